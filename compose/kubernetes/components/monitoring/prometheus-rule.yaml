apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: user-activity
spec: {}  # The transformers in rules/ add the groups of alerts.yaml.
