global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# The alerts and the dashboard rely on these job names.
scrape_configs:
  - {job_name: user-activity-consumer, static_configs: [{targets: ["consumer:8081"]}]}
  - {job_name: user-activity-relay, static_configs: [{targets: ["relay:8082"]}]}
  - {job_name: user-activity-api, static_configs: [{targets: ["api:8080"]}]}
  # Found by name, so that they are no targets unless the `sessions` profile is running.
  - {job_name: user-activity-tracker, dns_sd_configs: [{names: [tracker], type: A, port: 8085}]}
  - {job_name: user-activity-closer, dns_sd_configs: [{names: [closer], type: A, port: 8084}]}
