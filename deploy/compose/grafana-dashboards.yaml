apiVersion: 1
providers:
  - {name: runbus, type: file, options: {path: /etc/runbus-dashboards}}
