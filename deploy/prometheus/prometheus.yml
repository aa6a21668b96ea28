global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: attnd
    # Prometheus reloads targets.yml whenever it changes.
    file_sd_configs:
      - files: [targets.yml]
