# The outbox on Kubernetes: see docs/guides/kubernetes.md. You provide MongoDB, the broker, the
# image, and a Secret named `outbox`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, beat.yaml, api.yaml, flower.yaml]
labels:
  - pairs:
      app.kubernetes.io/name: outbox
    includeSelectors: true
patches:
  - path: pod-defaults.yaml
    target: {kind: Deployment}
configMapGenerator:
  # Add other settings in an overlay. A change renames the ConfigMap, which restarts the pods.
  - name: outbox
    literals: [OUTBOX_SHUTDOWN_TIMEOUT=25s]
