global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: runbus
    dns_sd_configs: # finds every replica after `--scale`
      - {names: [verifier, delivery, host], type: A, port: 9464, refresh_interval: 10s}
