# One pod with ephemeral storage.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolmesh-stores
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: toolmesh-stores}
  template:
    metadata:
      labels: {app.kubernetes.io/name: toolmesh-stores}
    spec:
      serviceAccountName: toolmesh
      securityContext:
        runAsNonRoot: true
        runAsUser: 70 # postgres, in its Alpine image
        fsGroup: 70
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17-alpine
          env:
            - {name: POSTGRES_USER, value: toolmesh}
            - {name: PGDATA, value: /data/postgres}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: toolmesh-stores, key: password}
          readinessProbe:
            tcpSocket: {port: 5432}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
        - name: valkey
          image: valkey/valkey:9-alpine
          command: [valkey-server, --requirepass, $(PASSWORD), --save, "", --maxmemory, 256mb]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: toolmesh-stores, key: password}
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: data
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: toolmesh-stores
spec:
  selector: {app.kubernetes.io/name: toolmesh-stores}
  ports:
    - {name: postgres, port: 5432}
    - {name: valkey, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolmesh-stores
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: toolmesh-stores}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: toolmesh}
