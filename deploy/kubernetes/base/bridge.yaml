apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolmesh-bridge
  labels: {app.kubernetes.io/component: bridge}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: bridge}
  template:
    metadata:
      labels: {app.kubernetes.io/component: bridge}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: bridge}
      containers:
        - name: mesh
          image: tooluniverse-mesh
          command: [tu, bridge]
          envFrom:
            - configMapRef: {name: toolmesh-settings}
          env:
            - {name: TOOLUNIVERSE_PORT_HTTP, value: "8080"}
            - {name: TOOLUNIVERSE_PORT_OPS, value: "9466"}
            - {name: TOOLUNIVERSE_REGISTRY, value: "toolmesh-registry:50052"}
            - {name: TOOLUNIVERSE_INVOKER, value: "toolmesh-invoker:50051"}
            # The ingress terminates HTTPS; gRPC still uses TLS.
            - {name: TOOLUNIVERSE_HTTPS, value: "false"}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # A tunnel agent connects to one pod, which invokers must reach.
            - {name: TOOLUNIVERSE_ADVERTISE_URL, value: "http://$(POD_IP):8080"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: ops, containerPort: 9466}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: toolmesh-bridge
  labels: {app.kubernetes.io/component: bridge}
spec:
  # Any replica can run a call, but a session's cancellations and notifications need affinity.
  sessionAffinity: ClientIP
  selector: {app.kubernetes.io/component: bridge}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: ops, port: 9466, targetPort: ops}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: toolmesh-bridge
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: bridge}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: toolmesh-bridge
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: toolmesh-bridge}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # A replica runs one event loop, so it saturates near one core.
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 600m}
