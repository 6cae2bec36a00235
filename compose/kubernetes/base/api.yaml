apiVersion: apps/v1
kind: Deployment
metadata:
  name: user-activity-api
  labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: api}
spec:
  replicas: 2  # Each has two workers.
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: api}
    spec:
      volumes:
        - {name: secrets, secret: {secretName: user-activity-api}}
      containers:
        - name: main
          image: user-activity-api
          ports:
            - {name: http, containerPort: 8080}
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
  name: user-activity-api
spec:
  selector: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: user-activity-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: api}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: user-activity-api
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: api}
  policyTypes: [Ingress]
  ingress:
    # The response names a device's user, so only the favorites service and Prometheus may connect.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: favorites}
          podSelector:
            matchLabels: {app.kubernetes.io/name: favorites}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: http}
