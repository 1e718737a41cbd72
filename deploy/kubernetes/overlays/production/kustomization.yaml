# Copy this directory, and set the image and the host name. Deploy PostgreSQL and Redis separately.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: toolmesh
resources:
  - ../../base
  - ingress.yaml
components:
  - ../../components/monitoring
images:
  - {name: tooluniverse-mesh, newName: tooluniverse-mesh, newTag: 0.1.0}
configMapGenerator:
  - name: toolmesh-settings
    behavior: merge
    literals:
      - TOOLUNIVERSE_PUBLIC_URL=https://tools.example.com
patches:
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - {op: replace, path: /spec/minReplicas, value: 3}
