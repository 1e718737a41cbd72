# For development on kind or minikube: one replica of each, with its own stores, and no TLS.
# Needs the Secrets toolmesh-keys and toolmesh-stores: see docs/operating.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: toolmesh
resources:
  - ../../base
  - stores.yaml
configMapGenerator:
  - name: toolmesh-settings
    behavior: replace
    literals:
      - TOOLUNIVERSE_HOME=/run/toolmesh/home
      - TOOLUNIVERSE_HOST=0.0.0.0
      - TOOLUNIVERSE_ALLOW_PLAINTEXT=true
      - TOOLUNIVERSE_PUBLIC_URL=http://localhost:8080
replicas:
  - {name: toolmesh-registry, count: 1}
patches:
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - {op: replace, path: /spec/minReplicas, value: 1}
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/name=toolmesh}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: mesh
                resources:
                  requests: {cpu: 50m}
            volumes:
              - name: tls
                secret: {optional: true}
