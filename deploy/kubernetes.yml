# An application with the proxy as its sidecar, for Kubernetes 1.29 or later. Put in your own two
# images and URL, and make a Secret named `redis` with the key `password`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: redonce
data:
  redonce.toml: |
    url = "redis://redis.default.svc:6379"
    password_file = "/run/secrets/redis/password"

    [proxy]
    admin = "0.0.0.0:9121"        # the kubelet and Prometheus come from outside the pod
    drain = "10s"
    max_buffered_bytes = 134_217_728

    [[proxy.listeners]]
    listen = "6380"               # on loopback, so only for this pod
    lend_credentials = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9121"
    spec:
      # The application's own time to stop, and then the proxy's `drain` and 3 s more.
      terminationGracePeriodSeconds: 45
      # An init container that always restarts is started before the application, and stopped after.
      initContainers:
        - name: redonce
          image: redonce:0.1.0
          restartPolicy: Always
          args: [proxy, --config, /etc/redonce/redonce.toml, --log, json]
          ports:
            - { name: admin, containerPort: 9121 }
          startupProbe:
            httpGet: { path: /health, port: admin }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /health, port: admin }
            timeoutSeconds: 5
          # It stops a rollout that has a wrong password. It also takes every pod out of service
          # while Redis is down, so remove it if the application can work without Redis.
          readinessProbe:
            httpGet: { path: /ready, port: admin }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { memory: 320Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          # With no `subPath`, so that a change reaches the files.
          volumeMounts:
            - { name: settings, mountPath: /etc/redonce, readOnly: true }
            - { name: password, mountPath: /run/secrets/redis, readOnly: true }
      containers:
        - name: shop
          image: shop:1.0.0
          env:
            - { name: REDIS_URL, value: "redis://127.0.0.1:6380" }
      volumes:
        - { name: settings, configMap: { name: redonce } }
        - { name: password, secret: { secretName: redis } }
