{{- range (include "runbus.services" . | fromJson).services }}
{{- $name := printf "%s-%s" (include "runbus.name" $) .component }}
{{- if .autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "runbus.metadata" (list $ .component) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .autoscaling.minReplicas }}
  maxReplicas: {{ .autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .autoscaling.cpuPercent }}}
{{- end }}
{{- if (.keda).enabled }}
{{- if .autoscaling.enabled }}
{{- fail (printf "Host %s: turn on autoscaling or keda, not both." .name) }}
{{- end }}
{{- if not (and .keda.agents $.Values.monitoring.prometheusUrl $.Values.monitoring.podMonitor.enabled) }}
{{- fail (printf "Host %s: keda needs keda.agents, monitoring.prometheusUrl and monitoring.podMonitor.enabled." .name) }}
{{- end }}
{{- $mine := printf "{job=%q, agent=~%q}" (include "runbus.job" $) (join "|" .keda.agents) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "runbus.metadata" (list $ .component) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .keda.minReplicas }}
  maxReplicaCount: {{ .keda.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        # On queue depth alone, hosts would be taken away as soon as they kept up.
        query: {{ printf "sum(max by (agent) (runbus_queue_depth%s)) + sum(runbus_runs_active%s)" $mine $mine | quote }}
        threshold: {{ quote .keda.runsPerReplica }}
        ignoreNullValues: "false" # missing metrics are no reason to scale down
{{- end }}
{{- end }}
