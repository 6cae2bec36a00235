apiVersion: apps/v1
kind: Deployment
metadata:
  name: user-activity-relay
  labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: relay}
spec:
  replicas: 2  # Only one publishes at a time. The second is a standby.
  selector:
    matchLabels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: relay}
  template:
    metadata:
      labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: relay}
    spec:
      volumes:
        - {name: secrets, secret: {secretName: user-activity-relay}}
      containers:
        - name: main
          image: user-activity-relay
          ports:
            - {name: http, containerPort: 8082}
