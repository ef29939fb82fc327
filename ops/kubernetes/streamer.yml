# Set the image, the brokers and the model, and create the secret. See docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamer
data:
  STREAMER_KAFKA__BOOTSTRAP_SERVERS: kafka:9092
  STREAMER_LLM__MODEL: gpt-6-luna
---
apiVersion: v1
kind: Service
metadata:
  name: streamer
  labels:
    app.kubernetes.io/name: streamer
spec:
  clusterIP: None
  # A paused worker is not ready, and that is when its metrics matter most.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: streamer
  ports:
    - name: metrics
      port: 9464
      targetPort: metrics
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: streamer
spec:
  serviceName: streamer
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: streamer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: streamer
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Longer than worker.shutdown_seconds, which is 25.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: streamer:0.1.0
          args: [run]
          envFrom:
            - configMapRef:
                name: streamer
            - secretRef:
                name: streamer
          env:
            # torch would otherwise start a thread for each core of the node.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          ports:
            - name: metrics
              containerPort: 9464
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 5Gi}  # add nvidia.com/gpu: 1 to use a GPU
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/streamer}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamer
spec:
  maxUnavailable: 1
  # An LLM outage makes every worker unready, and must not block the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: streamer
