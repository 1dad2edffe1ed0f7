{{/* The verifier, delivery and each host in one shape, as JSON: {"services": [...]}. */}}
{{- define "runbus.services" -}}
{{- $v := .Values -}}
{{- $verifier := dict "kind" "verifier" "component" "verifier" "args" list "grace" 30 "own" dict -}}
{{- $auth := $v.auth -}}
{{- $access := dict "auth" $auth.mode "guests" $auth.guests "allowed_origins" $auth.allowedOrigins
      "trusted_proxies" $auth.trustedProxies "jwks_url" $auth.jwksUrl "jwt_issuer" $auth.jwtIssuer
      "jwt_audience" $auth.jwtAudience "delivery_drain" $v.delivery.drain "worker_drain" $v.delivery.workerDrain -}}
{{- if $v.channels -}}
{{- $_ := set $access "channels" $v.channels -}}
{{- end -}}
{{- /* Grace: 5 s for load balancers to notice, the two drains, and 10 s to close. */ -}}
{{- $delivery := dict "kind" "delivery" "component" "delivery" "args" (list "--port" "8080")
      "grace" (add $v.delivery.workerDrain $v.delivery.drain 15) "own" $access -}}
{{- $services := list (merge $verifier $v.verifier) (merge $delivery $v.delivery) -}}
{{- range $v.hosts -}}
{{- $host := mergeOverwrite (deepCopy $v.hostDefaults) . -}}
{{- /* Grace: the drain, 10 s to hand on what is left, and 20 s for the app's lifespan to close. */ -}}
{{- $derived := dict "kind" "host" "component" (printf "host-%s" .name) "args" (list .app)
      "grace" (add $host.drain 30) "own" (dict "drain" $host.drain "max_runs" $host.maxRuns) -}}
{{- $services = append $services (merge $derived $host) -}}
{{- end -}}
{{- toJson (dict "services" $services) -}}
{{- end }}

{{/* The cap on all streams, in bytes. The rest of the volume is for indexes, Raft logs and compaction. */}}
{{- define "runbus.storeBytes" -}}
{{- if .Values.store.size -}}
{{- include "runbus.bytes" .Values.store.size -}}
{{- else if .Values.nats.enabled -}}
{{- div (mul (include "runbus.bytes" .Values.nats.volume.size) 3) 4 -}}
{{- end -}}
{{- end }}

{{/* Takes (list $ service), and gives its runbus.toml. */}}
{{- define "runbus.settings" -}}
{{- $ := first . -}}
{{- $service := last . -}}
{{- $v := $.Values -}}
{{- $all := dict "namespace" $v.subjectNamespace "store_bytes" (include "runbus.storeBytes" $) -}}
{{- range $name, $value := merge (omit $v.store "size") $v.limits -}}
{{- $_ := set $all (snakecase $name) $value -}}
{{- end -}}
{{- if $v.nats.enabled -}}
{{- $url := printf "nats://%s-nats:4222" (include "runbus.name" $) -}}
{{- $_ := merge $all (dict "nats_url" (list $url) "nats_user" $service.kind "replicas" (min $v.nats.replicas 3)) -}}
{{- else -}}
{{- $outside := $v.externalNats -}}
{{- $_ := merge $all (dict "nats_url" $outside.urls "replicas" $outside.replicas) -}}
{{- if eq $outside.auth "creds" -}}
{{- $_ := set $all "nats_credentials" "/etc/nats-auth/nats.creds" -}}
{{- end -}}
{{- if $outside.tls.secret -}}
{{- $_ := set $all "nats_tls_ca" "/etc/nats-tls/ca.crt" -}}
{{- end -}}
{{- if $outside.tls.clientCertificate -}}
{{- $_ := merge $all (dict "nats_tls_cert" "/etc/nats-tls/tls.crt" "nats_tls_key" "/etc/nats-tls/tls.key") -}}
{{- end -}}
{{- end -}}
{{- $given := dict -}}
{{- range $name, $value := mergeOverwrite $all $service.own (deepCopy $v.settings) $service.settings -}}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) -}}
{{- $_ := set $given $name $value -}}
{{- end -}}
{{- end -}}
{{- toToml $given -}}
{{- end }}

{{/* Takes (list $ kind), and gives the Secret with that service's credentials for an outside broker. */}}
{{- define "runbus.externalSecret" -}}
{{- $outside := (first .).Values.externalNats -}}
{{- get $outside.secretFor (last .) | default $outside.secret | required "externalNats.auth needs externalNats.secret." -}}
{{- end }}

{{/* Takes (list $ kind). A service is given only the secrets that it uses. */}}
{{- define "runbus.env" -}}
{{- $kind := last . -}}
{{- $v := (first .).Values -}}
{{- $secret := include "runbus.secretName" (first .) -}}
{{- $secrets := list -}}
{{- if $v.nats.enabled -}}
{{- $secrets = list (list "RUNBUS_NATS_PASSWORD" $secret (printf "nats-%s-password" $kind)) -}}
{{- else -}}
{{- range $key := get (dict "password" (list "user" "password") "token" (list "token")) $v.externalNats.auth | default list -}}
{{- $secrets = append $secrets (list (printf "RUNBUS_NATS_%s" (upper $key)) (include "runbus.externalSecret" $) $key) -}}
{{- end -}}
{{- end -}}
{{- if ne $kind "verifier" -}}
{{- $secrets = append $secrets (list "RUNBUS_SECRET_KEY" $secret "secret-key") -}}
{{- end -}}
{{- if and (eq $kind "delivery") (ne $v.auth.mode "none") -}}
{{- $secrets = concat $secrets (list (list "RUNBUS_API_KEYS" $secret "api-keys")
      (list "RUNBUS_JWT_SECRET" $secret "jwt-secret" true) (list "RUNBUS_WORKER_KEYS" $secret "worker-keys" true)) -}}
{{- end -}}
- {name: RUNBUS_CONFIG, value: /etc/runbus/runbus.toml}
{{- range $secrets }}
{{ include "runbus.fromSecret" . }}
{{- end }}
{{- with $v.tracing.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $v.tracing.sampleRatio }}}
{{- end }}
{{- end }}
