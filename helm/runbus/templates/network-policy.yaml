{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $release := dict "matchLabels" (include "runbus.selector" (list . "") | fromYaml) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "runbus.metadata" (list . "") | nindent 2 }}
spec:
  podSelector: {{ toJson $release }}
  policyTypes: [Ingress]
  # Each port's name exists only on the Pods that serve it.
  ingress:
    - ports: [{port: http}]
      {{- with $policy.httpFrom }}
      from: {{ append . (dict "podSelector" $release) | toJson }}
      {{- end }}
    - ports: [{port: nats}]
      from: {{ append $policy.natsFrom (dict "podSelector" $release) | toJson }}
    - ports: [{port: cluster}]
      from:
        - podSelector:
            matchLabels: {{- include "runbus.selector" (list . "nats") | nindent 14 }}
    {{- with $policy.metricsFrom }}
    - ports: [{port: ops}, {port: monitor}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
