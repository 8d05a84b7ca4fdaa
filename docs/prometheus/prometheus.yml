# A whole configuration. To add accmon to your own, copy rule_files and the scrape job.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: accmon
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9739"]
