# Optional: resources for the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [pod-monitors.yaml, prometheus-rule.yaml]
transformers: [rules]
