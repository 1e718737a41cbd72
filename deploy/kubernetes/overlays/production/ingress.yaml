apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: toolmesh
  # Ingress controllers bypass a Service's affinity, and MCP clients store no cookies.
  # These annotations are for ingress-nginx. Another controller needs four equivalent settings.
  annotations:
    nginx.ingress.kubernetes.io/upstream-hash-by: $http_authorization
    nginx.ingress.kubernetes.io/proxy-body-size: 64m
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
spec:
  tls:
    - hosts: [tools.example.com]
      secretName: toolmesh-ingress-tls
  rules:
    - host: tools.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: toolmesh-bridge, port: {name: http}}
