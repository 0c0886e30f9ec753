# For deploy/compose.yaml, where a service's name resolves to the addresses of all its containers.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: volstream-workers
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464, refresh_interval: 15s}
  - job_name: volstream-producers
    static_configs:
      - targets: ["producer:9464"]
  - job_name: volstream-books
    dns_sd_configs:
      - {names: [books], type: A, port: 9464, refresh_interval: 15s}
  - job_name: volstream-bridges
    dns_sd_configs:
      - {names: [bridge], type: A, port: 9464, refresh_interval: 15s}
