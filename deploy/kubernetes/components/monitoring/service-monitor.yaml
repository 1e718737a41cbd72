# Each job takes its Service's name, which the alerts and the dashboard rely on.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: toolmesh
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: toolmesh}
  endpoints:
    - {port: ops, path: /metrics, interval: 15s}
