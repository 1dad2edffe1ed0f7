{{/* At most 36 characters, which leaves room for "-host-" and a host's name. */}}
{{- define "runbus.name" -}}
{{- $name := contains "runbus" .Release.Name | ternary .Release.Name (printf "%s-runbus" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name -}}
{{- gt (len $name) 36 | ternary (printf "%s-%s" (trunc 29 $name | trimSuffix "-") (sha256sum $name | trunc 6)) $name -}}
{{- end }}

{{- define "runbus.secretName" -}}
{{- .Values.existingSecret | default (include "runbus.name" .) -}}
{{- end }}

{{/* The `job` label of this release's metrics. */}}
{{- define "runbus.job" -}}
{{ .Release.Namespace }}/{{ include "runbus.name" . }}
{{- end }}

{{/* Takes (list $ component). With an empty component it selects the whole release. */}}
{{- define "runbus.selector" -}}
app.kubernetes.io/name: runbus
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Takes (list $ component), and ends inside `labels` so that more can follow. */}}
{{- define "runbus.metadata" -}}
{{- $ := first . -}}
name: {{ list (include "runbus.name" $) (last .) | compact | join "-" }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "runbus.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* A size such as 20Gi or 500G, in bytes. */}}
{{- define "runbus.bytes" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mul (regexFind "^[0-9]+" .) (get $units (regexFind "[A-Za-z]+$" .)) -}}
{{- end }}
