# No invoker connects to this upstream. It stores a value for the keys that mesh.yaml omits.
upstreams:
  - name: offline
    urls: [https://a.invalid/mcp, https://b.invalid/mcp]
    transport: sse
    auth_env: OFFLINE_TOKEN
    headers: {X-Tenant: acme}
    allow_http: true
    prefix: off_
    only: [read]
    shared: true
    stateful: true
    handshake_timeout: 5
    idle_timeout: 60
    policy:
      max_wait: 5
      attempt_timeout: 2
      retries: 1
      retry_budget: 0.5
      trust_read_only: true
      breaker: {failures: 3, cooldown: 2, max_cooldown: 20}
      rate_limit: {per_second: 2, group: provider}
      max_concurrency: 4
      cache: {ttl: 10, stale_if_error: 100}
      hedge: 0.5
