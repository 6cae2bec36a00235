# What all pods of the service share. The base and the sessions component include it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: pod.yaml
    target: {kind: Deployment|Job, labelSelector: app.kubernetes.io/name=user-activity}
  - path: probes.yaml
    target: {kind: Deployment, labelSelector: app.kubernetes.io/name=user-activity}
