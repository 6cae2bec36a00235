# An overlay to copy and edit.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: user-activity
resources: [../base]
components: [../components/sessions, ../components/monitoring]

images:
  - {name: user-activity-consumer, newName: example.com/user-activity-consumer, newTag: 0.2.0}
  - {name: user-activity-relay, newName: example.com/user-activity-relay, newTag: 0.2.0}
  - {name: user-activity-api, newName: example.com/user-activity-api, newTag: 0.2.0}
  - {name: user-activity-tracker, newName: example.com/user-activity-tracker, newTag: 0.2.0}
  - {name: user-activity-closer, newName: example.com/user-activity-closer, newTag: 0.2.0}

configMapGenerator:
  - name: user-activity
    behavior: merge
    literals:
      - UA_KAFKA_BOOTSTRAP_SERVERS=kafka.kafka:9092
      - UA_JWT_ISSUER=https://sso.example.com/realms/example
      - UA_JWT_AUDIENCE=user-activity
      - UA_JWT_ALLOWED_CLIENTS=favorites
      - UA_USER_JWT_ISSUER=https://sso.example.com/realms/example
      - UA_USER_JWT_AUDIENCE=user-activity
      - UA_CORS_ORIGINS=https://www.example.com
      - UA_TRUSTED_PROXY_HOPS=1
