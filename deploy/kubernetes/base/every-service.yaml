# The settings common to the three Deployments.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      serviceAccountName: toolmesh
      enableServiceLinks: false
      # More than the shutdown delay and the drain timeout together. A pod exits as soon as its
      # calls have finished.
      terminationGracePeriodSeconds: 3660
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mesh
          env:
            - name: TOOLUNIVERSE_MESH_KEY
              valueFrom:
                secretKeyRef: {name: toolmesh-keys, key: service}
          startupProbe:
            httpGet: {path: /healthz, port: ops}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /run/toolmesh/home}
            - {name: tls, mountPath: /run/toolmesh/tls, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: home
          emptyDir: {sizeLimit: 1Gi}
        - name: tls
          secret: {secretName: toolmesh-tls, defaultMode: 0440}
