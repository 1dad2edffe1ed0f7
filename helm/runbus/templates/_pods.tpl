{{/* Takes (list $ image). */}}
{{- define "runbus.image" -}}
{{- $image := last . -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "runbus.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ pod), where `pod` is a `pod` section of the values. */}}
{{- define "runbus.podSpec" -}}
{{- $pod := last . -}}
enableServiceLinks: false # a Service named runbus would set RUNBUS_PORT
automountServiceAccountToken: {{ not (empty $pod.serviceAccountName) }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- $given := pick $pod "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- range $key, $value := set $given "imagePullSecrets" (first .).Values.imagePullSecrets }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "runbus.spread" -}}
topologySpreadConstraints:
  {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "runbus.selector" $ | nindent 8 }}
  {{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "runbus.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "runbus.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "runbus.selector" . | nindent 6 }}
{{- end }}

{{/* Takes (list variable secret key), and optionally true if the key may be missing. */}}
{{- define "runbus.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}, optional: {{ eq (len .) 4 }}}
{{- end }}
