# The dashboard, for a Grafana whose sidecar loads ConfigMaps with this label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: toolmesh-dashboard
    files: [dashboards/toolmesh.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
