global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: streamer
    # Compose's DNS gives one address for each scaled worker.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9464
        refresh_interval: 10s

  # Alerts and the dashboard keep jobs apart, so made-up traffic never counts towards the real deployment's figures.
  - job_name: samples
    dns_sd_configs:
      - names: [sample-worker]
        type: A
        port: 9464
        refresh_interval: 10s
