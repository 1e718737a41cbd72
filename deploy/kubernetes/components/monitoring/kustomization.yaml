# Scraping, alerts and the dashboard, for a cluster that runs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service-monitor.yaml
  - rules.yaml
  - ../../../grafana
