apiVersion: apps/v1
kind: Deployment
metadata:
  name: user-activity-closer
  labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: closer}
spec:
  replicas: 1  # One is enough. Several share the work.
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: closer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: closer}
    spec:
      volumes:
        - {name: secrets, secret: {secretName: user-activity-closer}}
      containers:
        - name: main
          image: user-activity-closer
          ports:
            - {name: http, containerPort: 8084}
