apiVersion: builtin
kind: PatchTransformer
metadata:
  name: add-groups
target: {kind: PrometheusRule, name: user-activity}
patch: |
  apiVersion: monitoring.coreos.com/v1
  kind: PrometheusRule
  metadata: {name: user-activity}
  # Rule file:
---
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: move-groups-into-spec
target: {kind: PrometheusRule, name: user-activity}
patch: |
  - {op: move, from: /groups, path: /spec/groups}
