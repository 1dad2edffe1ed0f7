{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "runbus.name" .)).data | default dict }}
{{- $keys := list "api-keys" "worker-keys" "jwt-secret" "secret-key" "nats-route-password" }}
{{- range $user, $_ := include "runbus.natsUsers" . | fromJson }}
{{- $keys = append $keys (printf "nats-%s-password" $user) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "runbus.metadata" (list . "") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # like the volumes, whose data was sealed and signed with these keys
data:
  {{- range $keys }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
