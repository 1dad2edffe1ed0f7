{{- $service := .Values.delivery.service }}
apiVersion: v1
kind: Service
metadata: {{- include "runbus.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector: {{- include "runbus.selector" (list . "delivery") | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port }}, targetPort: http}
{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $host := required "ingress.enabled needs ingress.host." $ingress.host }}
{{- /* Delivery limits a body's size itself, and refuses with an error that a program can read. */}}
{{- $streaming := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "0"
      "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" }}
{{- $annotations := dict }}
{{- range $key, $value := $streaming }}
{{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "runbus.metadata" (list . "") | nindent 2 }}
  annotations: {{- mergeOverwrite $annotations $ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "runbus.name" . }}, port: {name: http}}
{{- end }}
