apiVersion: apps/v1
kind: Deployment
metadata:
  name: user-activity-tracker
  labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: tracker}
spec:
  replicas: 2  # Each has two workers.
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: tracker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: tracker}
    spec:
      volumes:
        - {name: secrets, secret: {secretName: user-activity-tracker}}
      containers:
        - name: main
          image: user-activity-tracker
          ports:
            - {name: http, containerPort: 8083}
            - {name: metrics, containerPort: 8085}
          env:
            - {name: UA_METRICS_PORT, value: "8085"}
          # A rollout with a wrong setting never takes traffic.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 60
          # The Service stops routing to the pod before the process stops.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
---
apiVersion: v1
kind: Service
metadata:
  name: user-activity-tracker
spec:
  selector: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: tracker}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: user-activity-tracker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: tracker}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: user-activity-tracker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: tracker}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: http}  # Public, through your Ingress.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: metrics}
