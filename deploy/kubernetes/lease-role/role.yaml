# Give your pods `serviceAccountName: outbox-leader`, or bind the Role to their own account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: outbox-leader
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outbox-leader
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outbox-leader
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: outbox-leader
subjects:
  - kind: ServiceAccount
    name: outbox-leader
