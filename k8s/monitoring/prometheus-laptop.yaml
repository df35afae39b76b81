global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: genk8s
    static_configs:
      # Give a second run metrics.port=9401, and so on.
      - targets:
          - 127.0.0.1:9400
          - 127.0.0.1:9401
          - 127.0.0.1:9402
          - 127.0.0.1:9403
