# This patch is applied to every Deployment. It meets the "restricted" Pod Security Standard.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-deployment
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # Service links would set variables such as OUTBOX_API_PORT, which look like settings.
      enableServiceLinks: false
      # This must exceed OUTBOX_SHUTDOWN_TIMEOUT, so that running deliveries can finish.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
      containers:
        - name: outbox
          image: celery-mongo-outbox:0.3.0
          envFrom:
            - configMapRef: {name: outbox}
          env:
            - name: OUTBOX_MONGO_URL
              valueFrom:
                secretKeyRef: {name: outbox, key: OUTBOX_MONGO_URL}
            - name: OUTBOX_BROKER_URL
              valueFrom:
                secretKeyRef: {name: outbox, key: OUTBOX_BROKER_URL}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
