apiVersion: 1
providers:
  - name: toolmesh
    type: file
    options: {path: /etc/grafana/dashboards}
