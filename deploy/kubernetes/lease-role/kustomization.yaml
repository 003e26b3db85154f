# What an application of yours needs for KubernetesLeases. The outbox itself does not use it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [role.yaml]
