# Optional: the tracker and the closer.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [tracker.yaml, closer.yaml]
components: [../pod-defaults]
