# Workers are stateless: model state is in Redis, and moves with its Kafka partition.
apiVersion: v1
kind: ConfigMap
metadata:
  name: volstream
data:
  VOLSTREAM_KAFKA: kafka:9092
  VOLSTREAM_REDIS: redis://redis:6379
  VOLSTREAM_METRICS_HOST: 0.0.0.0
  VOLSTREAM_METRICS_PORT: "9464"
  VOLSTREAM_JSON_LOGS: "true"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: volstream-worker
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: volstream-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: volstream-worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # A Service called volstream-redis or the like would otherwise set VOLSTREAM_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: volstream-worker}
      containers:
        - name: worker
          image: volstream:0.2.0
          args: [consume, --to-kafka]
          envFrom:
            - configMapRef: {name: volstream}
            - secretRef: {name: volstream, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: volstream-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: volstream-worker}
