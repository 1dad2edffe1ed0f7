{{/* files/nats-users.yaml for this namespace, as JSON. */}}
{{- define "runbus.natsUsers" -}}
{{- $ns := .Values.subjectNamespace -}}
{{- $users := .Files.Get "files/nats-users.yaml" | replace "{ns}" $ns | replace "{NS}" (upper $ns) | fromYaml -}}
{{- range $user := $users -}}
{{- range $stream := .pages -}}
{{- range list "CREATE.%s" "CREATE.%s.>" "MSG.NEXT.%s.*" "DELETE.%s.*" -}}
{{- $subject := printf (print "$JS.API.CONSUMER." .) (printf "%s_%s" (upper $ns) $stream) -}}
{{- $_ := set $user "publish" (append $user.publish $subject) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $users -}}
{{- end }}

{{/* Takes (list name user). */}}
{{- define "runbus.natsUser" -}}
{
  user: {{ first . }}
  password: ${{ upper (first .) }}_PASSWORD
  permissions {
    {{- range $action := list "publish" "subscribe" }}
    {{ $action }}: [
      {{- range get (last $) $action }}
      {{ quote . }}
      {{- end }}
    ]
    {{- end }}
  }
}
{{- end }}

{{- define "runbus.natsConfig" -}}
{{- $users := include "runbus.natsUsers" . | fromJson -}}
server_name: $POD_NAME
listen: "0.0.0.0:4222"
http: "0.0.0.0:8222"
pid_file: "/var/run/nats/nats.pid"
lame_duck_grace_period: 10s
lame_duck_duration: 30s

jetstream {
  store_dir: "/data"
  max_file_store: {{ div (mul (include "runbus.bytes" .Values.nats.volume.size) 9) 10 }}
  sync_interval: {{ quote .Values.nats.syncInterval }}
}
{{- if gt (int .Values.nats.replicas) 1 }}

cluster {
  name: {{ include "runbus.name" . | quote }}
  listen: "0.0.0.0:6222"
  no_advertise: true
  authorization { user: route, password: $ROUTE_PASSWORD }
  routes: $ROUTES
}
{{- end }}

accounts {
  runbus {
    jetstream: enabled
    users: [
      {{- range $name, $user := $users }}
      {{- if not .ownAccount }}
      {{- include "runbus.natsUser" (list $name $user) | nindent 6 }}
      {{- end }}
      {{- end }}
    ]
    exports: [
      {{- $services := list }}
      {{- $streams := list }}
      {{- range $users }}
      {{- if .ownAccount }}
      {{- $services = concat $services .publish }}
      {{- $streams = concat $streams .subscribe }}
      {{- end }}
      {{- end }}
      {{- range uniq $services }}
      {{- /* Unless it says otherwise, an export lets one answer through, within two minutes. */}}
      { service: {{ quote . }}
        {{- if or (contains ".MSG.NEXT." .) (hasSuffix ".workers" .) }}, response_type: stream{{ end }}
        {{- if hasSuffix ".tool.>" . }}, response_threshold: "24h"{{ end }} }
      {{- end }}
      {{- range uniq $streams }}
      { stream: {{ quote . }} }
      {{- end }}
    ]
  }
  {{- range $name, $user := $users }}
  {{- if .ownAccount }}
  {{ $name }} {
    users: [
      {{- include "runbus.natsUser" (list $name $user) | nindent 6 }}
    ]
    imports: [
      {{- range .publish }}
      { service: { account: runbus, subject: {{ quote . }} } }
      {{- end }}
      {{- range .subscribe }}
      { stream: { account: runbus, subject: {{ quote . }} } }
      {{- end }}
    ]
  }
  {{- end }}
  {{- end }}
}
{{- end }}
