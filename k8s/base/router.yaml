apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: &router { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: router }
  template:
    metadata:
      labels: *router
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 40  # The pause below, then up to 25 s to finish its streams.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *router }
      containers:
        - name: tokenyard
          image: tokenyard-router
          args:
            - router
            - --host=0.0.0.0
            - --port=8000
            - --grpc-port=50051
            - --tokenizer-address=tokenizers:50052
            - --worker-address=workers:50053
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 50051 }
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          lifecycle:
            # New connections still arrive until every node has heard that this pod is leaving.
            preStop:
              sleep: { seconds: 5 }
          startupProbe:
            grpc: { port: 50051, service: liveness }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            grpc: { port: 50051, service: liveness }
            timeoutSeconds: 5
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: router }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: routers
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: router }
