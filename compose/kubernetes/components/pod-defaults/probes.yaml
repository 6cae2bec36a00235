apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          # With /readyz, a database outage would remove every pod from its Service. Callers would then get a
          # connection error instead of a 503 with Retry-After.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
