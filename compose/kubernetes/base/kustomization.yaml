apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [consumer.yaml, relay.yaml, api.yaml, migrate.yaml]
components: [../components/pod-defaults]

# An overlay merges its UA_* settings into this ConfigMap. Each process reads only its own.
configMapGenerator:
  - name: user-activity
    literals: [UA_DATABASE_URL_FILE=/run/secrets/user-activity/database-url]
