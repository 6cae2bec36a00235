apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35  # A process stops within 30 s, after a preStop sleep of up to 5 s.
      # With the container's context below, this meets the `restricted` Pod Security level.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          envFrom:
            - configMapRef: {name: user-activity}
          # Secrets are files, which UA_*_FILE settings name, so that they are not in the environment.
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets/user-activity, readOnly: true}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 256Mi}  # Enough for any process, with two workers in a web application.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true  # The processes write only to /dev/shm.
