global:
  scrape_interval: 30s

rule_files:
  - rules.yaml

# The Collector pushes its metrics. To scrape processes instead, list them in targets.yaml.
scrape_configs:
  - job_name: llmstats
    file_sd_configs:
      - files: [targets.yaml]

storage:
  tsdb:
    out_of_order_time_window: 30m # a batch that the Collector retries arrives late
