# Needs workers.yaml, and the positions: kubectl create configmap volstream-books --from-file=books.csv
apiVersion: apps/v1
kind: Deployment
metadata:
  name: volstream-books
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: volstream-books}
  template:
    metadata:
      labels: {app.kubernetes.io/name: volstream-books}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: books, configMap: {name: volstream-books}}
      containers:
        - name: books
          image: volstream:0.2.0
          args: [books, /books/books.csv]
          envFrom:
            - configMapRef: {name: volstream}
            - secretRef: {name: volstream, optional: true}
          # Not a subPath, which would not follow changes to the ConfigMap.
          volumeMounts:
            - {name: books, mountPath: /books, readOnly: true}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
