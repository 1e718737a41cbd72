apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolmesh-invoker
  labels: {app.kubernetes.io/component: invoker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: invoker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: invoker}
    spec:
      # Makes the pod's init PID 1, which reaps the orphaned processes of stdio upstreams.
      shareProcessNamespace: true
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: invoker}
      containers:
        - name: mesh
          image: tooluniverse-mesh
          command: [tu, invoker]
          envFrom:
            # The environment variables for upstreams' `auth_env` and `env:` references.
            - secretRef: {name: toolmesh-upstreams, optional: true}
            - configMapRef: {name: toolmesh-settings}
          env:
            - {name: TOOLUNIVERSE_PORT_GRPC, value: "50051"}
            - {name: TOOLUNIVERSE_PORT_OPS, value: "9464"}
            - {name: TOOLUNIVERSE_REGISTRY, value: "toolmesh-registry:50052"}
            - name: TOOLUNIVERSE_REDIS
              valueFrom:
                secretKeyRef: {name: toolmesh-stores, key: redis}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: ops, containerPort: 9464}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: toolmesh-invoker
  labels: {app.kubernetes.io/component: invoker}
spec:
  # Headless: gRPC clients reuse connections, so load balancing needs each pod's address.
  clusterIP: None
  selector: {app.kubernetes.io/component: invoker}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: ops, port: 9464, targetPort: ops}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: toolmesh-invoker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: invoker}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: toolmesh-invoker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: toolmesh-invoker}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # A replica runs one event loop, so it saturates near one core.
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 600m}
