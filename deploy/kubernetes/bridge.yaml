# Needs workers.yaml. The replicas share the topic if it is keyed by symbol; otherwise one is a standby.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: volstream-bridge
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: volstream-bridge}
  template:
    metadata:
      labels: {app.kubernetes.io/name: volstream-bridge}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: bridge
          image: volstream:0.2.0
          args: [produce, kafka, --from-topic, trades, --fields, "symbol=ric,time=ts,price=px"]
          envFrom:
            - configMapRef: {name: volstream}
            - secretRef: {name: volstream, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
