# Each gateway's /metrics covers the whole fleet, so list one address for a fleet.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: shoal
    # Tenants' totals are shown only to the admin key:
    # authorization: {credentials_file: /path/to/admin-key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
