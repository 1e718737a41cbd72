# Needs the Secrets toolmesh-keys, toolmesh-stores and toolmesh-tls: see docs/operating.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: toolmesh
labels:
  - pairs: {app.kubernetes.io/name: toolmesh}
    includeSelectors: true
images:
  - {name: tooluniverse-mesh, newTag: 0.1.0}
resources:
  - namespace.yaml
  - registry.yaml
  - invoker.yaml
  - bridge.yaml
  - network-policies.yaml
patches:
  - path: every-service.yaml
    target: {kind: Deployment}
configMapGenerator:
  - name: toolmesh-settings
    literals:
      - TOOLUNIVERSE_HOME=/run/toolmesh/home
      - TOOLUNIVERSE_HOST=0.0.0.0
      - TOOLUNIVERSE_TLS_CERT=/run/toolmesh/tls/tls.crt
      - TOOLUNIVERSE_TLS_KEY=/run/toolmesh/tls/tls.key
      - TOOLUNIVERSE_TLS_CA=/run/toolmesh/tls/ca.crt
      - TOOLUNIVERSE_MUTUAL_TLS=true
      # Lets Services and proxies stop routing requests to the pod before it drains.
      - TOOLUNIVERSE_SHUTDOWN_DELAY=5
      # The kubelet sends no second signal, so this aborts a long-running call with an error
      # before SIGKILL. It far exceeds the default call timeout, which progress resets.
      - TOOLUNIVERSE_DRAIN_TIMEOUT=3600
