# Two beats are safe, since a tick only wakes the leader. With two, one may be lost.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-beat
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: beat}
  template:
    metadata:
      labels: {app.kubernetes.io/component: beat}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: beat}
      containers:
        - name: outbox
          command: [celery, -A, outbox, beat]
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 384Mi}
          # It passes while ticks reach a worker. That also depends on the broker and the workers,
          # so it is no reason for a restart.
          readinessProbe:
            exec:
              command:
                - python
                - -c
                - >-
                  from outbox.ops.health import check_health;
                  from outbox.settings import load_settings;
                  from outbox.store import Store;
                  settings = load_settings();
                  exit(not check_health(Store.connect(settings), settings).beat)
            periodSeconds: 30
            timeoutSeconds: 20
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outbox-beat
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: beat}
