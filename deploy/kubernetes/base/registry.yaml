apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolmesh-registry
  labels: {app.kubernetes.io/component: registry}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: registry}
  template:
    metadata:
      labels: {app.kubernetes.io/component: registry}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: registry}
      containers:
        - name: mesh
          image: tooluniverse-mesh
          command: [tu, registry]
          envFrom:
            - configMapRef: {name: toolmesh-settings}
          env:
            - {name: TOOLUNIVERSE_PORT_GRPC, value: "50052"}
            - {name: TOOLUNIVERSE_PORT_OPS, value: "9465"}
            - name: TOOLUNIVERSE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: toolmesh-keys, key: admin}
            - name: TOOLUNIVERSE_DATABASE
              valueFrom:
                secretKeyRef: {name: toolmesh-stores, key: database}
            # For `kubectl exec ... -- tu`: only this pod has the admin key.
            - {name: TOOLUNIVERSE_REGISTRY, value: "toolmesh-registry:50052"}
            - {name: TOOLUNIVERSE_MESH, value: "toolmesh-invoker:50051"}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: ops, containerPort: 9465}
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: toolmesh-registry
  labels: {app.kubernetes.io/component: registry}
spec:
  # Headless: gRPC clients reuse connections, so load balancing needs each pod's address.
  clusterIP: None
  selector: {app.kubernetes.io/component: registry}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
    - {name: ops, port: 9465, targetPort: ops}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: toolmesh-registry
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: registry}
