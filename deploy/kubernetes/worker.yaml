apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-worker
spec:
  replicas: 2
  # A worker that must migrate the database is not ready until all old workers have stopped.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: worker}
      containers:
        - name: outbox
          command: [celery, -A, outbox, worker]
          env:
            - name: OUTBOX_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: outbox, key: OUTBOX_SECRET_KEY}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          # The ping travels through the broker. So the liveness probe waits ten minutes, and a
          # shorter outage of the broker restarts no worker.
          readinessProbe:
            exec:
              command: [sh, -c, 'celery -A outbox inspect ping --timeout 10 -d "celery@$(hostname)"']
            periodSeconds: 30
            timeoutSeconds: 20
          livenessProbe:
            exec:
              command: [sh, -c, 'celery -A outbox inspect ping --timeout 10 -d "celery@$(hostname)"']
            periodSeconds: 120
            timeoutSeconds: 20
            failureThreshold: 5
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outbox-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
