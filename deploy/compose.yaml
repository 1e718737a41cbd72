# The whole mesh on one host. It has no default passwords, and publishes ports on loopback only.
# docs/operating.md shows how to write the .env file that it needs.
name: toolmesh

x-mesh: &mesh
  image: tooluniverse-mesh:0.1.0
  pull_policy: never
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp, "/run/toolmesh/home:uid=10001"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Longer than TOOLUNIVERSE_DRAIN_TIMEOUT. A service exits as soon as its calls have finished.
  stop_grace_period: 61m
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import os, urllib.request
        urllib.request.urlopen(f"http://127.0.0.1:{os.environ['TOOLUNIVERSE_PORT_OPS']}/readyz")
    interval: 10s
    start_period: 30s

x-environment: &environment
  TOOLUNIVERSE_HOME: /run/toolmesh/home
  TOOLUNIVERSE_HOST: 0.0.0.0
  # Traffic between the services never leaves this host.
  TOOLUNIVERSE_ALLOW_PLAINTEXT: "true"
  # Docker sends no second signal, so this aborts a long-running call with an error before SIGKILL.
  TOOLUNIVERSE_DRAIN_TIMEOUT: "3600"
  TOOLUNIVERSE_REGISTRY: registry:50052
  TOOLUNIVERSE_MESH_KEY: ${TOOLUNIVERSE_MESH_KEY:?set it in deploy/.env}

services:
  registry:
    <<: *mesh
    # Builds for all three services, since concurrent builds of one tag can conflict.
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [registry]
    environment:
      <<: *environment
      TOOLUNIVERSE_PORT_GRPC: "50052"
      TOOLUNIVERSE_PORT_OPS: "9465"
      # For `docker compose exec registry tu`: only this container has the admin key.
      TOOLUNIVERSE_MESH: invoker:50051
      TOOLUNIVERSE_ADMIN_KEY: ${TOOLUNIVERSE_ADMIN_KEY:?set it in deploy/.env}
      TOOLUNIVERSE_DATABASE: postgresql://toolmesh:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/toolmesh
    depends_on:
      postgres: {condition: service_healthy}

  invoker:
    <<: *mesh
    command: [invoker]
    environment:
      <<: *environment
      TOOLUNIVERSE_PORT_OPS: "9464"
      TOOLUNIVERSE_REDIS: redis://:${VALKEY_PASSWORD:?set it in deploy/.env}@valkey:6379
    # The environment variables for upstreams' `auth_env` and `env:` references.
    env_file: [{path: upstreams.env, required: false}]
    deploy: {replicas: 2}
    ports: ["127.0.0.1::50051"]
    depends_on: [registry, valkey]

  bridge:
    <<: *mesh
    command: [bridge]
    environment:
      <<: *environment
      TOOLUNIVERSE_PORT_OPS: "9466"
      TOOLUNIVERSE_INVOKER: invoker:50051
      TOOLUNIVERSE_PUBLIC_URL: http://localhost:8080
      TOOLUNIVERSE_ADVERTISE_URL: http://bridge:8080
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [registry, invoker]

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: toolmesh
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=toolmesh]
      interval: 5s

  valkey:
    image: valkey/valkey:9-alpine
    restart: unless-stopped
    # Stores idempotency records, so persistence is on and eviction is off.
    command:
      - valkey-server
      - --requirepass
      - ${VALKEY_PASSWORD:?set it in deploy/.env}
      - --appendonly
      - "yes"
      - --maxmemory
      - 512mb
      - --maxmemory-policy
      - noeviction
    volumes: ["valkey:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/toolmesh.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  postgres:
  valkey:
  prometheus:
  grafana:
