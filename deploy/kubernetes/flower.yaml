apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-flower
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: flower}
  template:
    metadata:
      labels: {app.kubernetes.io/component: flower}
    spec:
      containers:
        - name: outbox
          command: [celery, -A, outbox, flower]
          env:
            - {name: FLOWER_ADDRESS, value: 0.0.0.0}
            - {name: FLOWER_PORT, value: "5555"}
            - name: FLOWER_BASIC_AUTH
              valueFrom:
                secretKeyRef: {name: outbox, key: FLOWER_BASIC_AUTH}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          ports:
            - {name: http, containerPort: 5555}
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: outbox-flower
spec:
  selector: {app.kubernetes.io/component: flower}
  ports:
    - {name: http, port: 5555, targetPort: http}
