# For the Compose stack. Elsewhere, keep the job names, which the rules and dashboards use, and change the targets.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  # The sink already pages for these. Remove this rule to page from Prometheus instead.
  alert_relabel_configs:
    - { source_labels: [severity], regex: critical, action: drop }
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: laterank-serve
    authorization:
      credentials_file: /run/secrets/laterank_token
    static_configs:
      - targets: [serve:8400]

  # One address for each replica.
  - job_name: laterank-stream
    dns_sd_configs:
      - { names: [stream], type: A, port: 9410 }

  - job_name: laterank-sink
    dns_sd_configs:
      - { names: [sink], type: A, port: 9410 }

  # The GPU nodes, each running `laterank tail --metrics 0.0.0.0:9410`.
  - job_name: laterank-tail
    file_sd_configs:
      - files: [agents.yml]
