# For Compose, whose DNS resolves a service's name to the address of each replica.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: toolmesh-registry
    dns_sd_configs: [{names: [registry], type: A, port: 9465}]
  - job_name: toolmesh-invoker
    dns_sd_configs: [{names: [invoker], type: A, port: 9464}]
  - job_name: toolmesh-bridge
    dns_sd_configs: [{names: [bridge], type: A, port: 9466}]
