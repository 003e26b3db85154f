# The probes use /livez. /healthz also fails when no worker polls, and then the API must still take
# events and show the dashboard. Point your monitoring at /healthz.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: api}
      containers:
        - name: outbox
          command: [outbox, serve, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: OUTBOX_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: outbox, key: OUTBOX_SECRET_KEY}
            - name: OUTBOX_API_TOKEN
              valueFrom:
                secretKeyRef: {name: outbox, key: OUTBOX_API_TOKEN}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          lifecycle:
            # The pod keeps serving until the Service has stopped sending it requests.
            preStop:
              exec:
                command: [sleep, "5"]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: outbox-api
spec:
  selector: {app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outbox-api
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: api}
