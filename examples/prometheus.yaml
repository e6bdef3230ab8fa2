# prometheus --config.file=examples/prometheus.yaml
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: minivllm
    static_configs:
      - targets: ["127.0.0.1:8000"]
