global:
  scrape_interval: 5s

scrape_configs:
  # The router reports for the workers too.
  - job_name: tokenyard
    static_configs:
      - targets: ["router:8000"]
