apiVersion: v1
kind: Namespace
metadata:
  name: toolmesh
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: toolmesh
automountServiceAccountToken: false
