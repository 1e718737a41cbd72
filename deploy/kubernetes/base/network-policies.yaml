# Policies are additive: the first denies all traffic except DNS, OTLP and scrapes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolmesh
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: toolmesh}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: ops}]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: [{namespaceSelector: {}}]
      ports: [{port: 4317}, {port: 4318}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolmesh-registry
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: registry}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: toolmesh}
      ports: [{port: 50052}]
  egress:
    - ports: [{port: 5432}]
    # For `tu`, run in this pod.
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: toolmesh}
      ports: [{port: 50051}, {port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolmesh-invoker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: invoker}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: toolmesh}
        # Applications that use the SDK.
        - namespaceSelector:
            matchLabels: {toolmesh/client: "true"}
      ports: [{port: 50051}]
  egress:
    # Upstreams may have any address except link-local ones, which serve cloud credentials.
    - to:
        - namespaceSelector: {}
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolmesh-bridge
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: bridge}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8080}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: toolmesh}
      ports: [{port: 50051}, {port: 50052}]
