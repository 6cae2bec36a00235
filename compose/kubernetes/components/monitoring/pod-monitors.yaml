apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: user-activity
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity}
  podMetricsEndpoints:
    # The alerts and the dashboard expect the jobs user-activity-consumer, user-activity-relay and so on.
    - port: http
      relabelings:
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: tracker}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: user-activity-$1
    # Only the tracker has this port. Its http port is public, and serves no metrics.
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: user-activity-tracker}
