# The processes wait, unready, until the schema is migrated.
apiVersion: batch/v1
kind: Job
metadata:
  name: user-activity-migrate
  labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: migrate}
spec:
  ttlSecondsAfterFinished: 300  # A Job is immutable, so the next release can apply its own only once this one is gone.
  template:
    metadata:
      labels: {app.kubernetes.io/name: user-activity, app.kubernetes.io/component: migrate}
    spec:
      restartPolicy: OnFailure
      volumes:
        - {name: secrets, secret: {secretName: user-activity-migrate}}  # The schema owner's URL.
      containers:
        - name: main
          image: user-activity-consumer
          args: [migrate]
