apiVersion: apps/v1
kind: Deployment
metadata:
  name: user-activity-consumer
  labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: consumer}
spec:
  replicas: 2  # At most one per partition of the sign-in topic is useful.
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: consumer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: consumer}
    spec:
      volumes:
        - {name: secrets, secret: {secretName: user-activity-consumer}}
      containers:
        - name: main
          image: user-activity-consumer
          ports:
            - {name: http, containerPort: 8081}
