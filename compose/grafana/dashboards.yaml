apiVersion: 1
providers:
  - {name: user-activity, type: file, options: {path: /etc/grafana/dashboards}}
