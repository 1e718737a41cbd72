#!/bin/sh
# Prints rules.yaml. Kustomize cannot wrap a plain rule file in a resource by itself.
cat <<'HEADER'
# Generated from deploy/prometheus/alerts.yaml: sh generate-rules.sh > rules.yaml
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: toolmesh
spec:
HEADER
sed 's/^./  &/' "$(dirname "$0")/../../../prometheus/alerts.yaml"
