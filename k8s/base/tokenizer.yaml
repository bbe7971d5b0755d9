apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenizer
spec:
  replicas: 2
  # A cluster's DNS caches a name for 30 s, and the routers must find a new pod before the next old one stops.
  minReadySeconds: 40
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: &tokenizer { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: tokenizer }
  template:
    metadata:
      labels: *tokenizer
    spec:
      terminationGracePeriodSeconds: 20  # It hands its requests over within 10 s.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *tokenizer }
      containers:
        - name: tokenyard
          image: tokenyard-tokenizer
          args: [tokenizer, $(MODEL), --host=0.0.0.0, --port=50052]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: tokenyard, key: HF_TOKEN, optional: true }
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: { name: tokenyard, key: AWS_ACCESS_KEY_ID, optional: true }
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: { name: tokenyard, key: AWS_SECRET_ACCESS_KEY, optional: true }
          ports:
            - { name: grpc, containerPort: 50052 }
          resources:
            requests: { cpu: 500m, memory: 512Mi, ephemeral-storage: 1Gi }
            limits: { memory: 2Gi }
          startupProbe:
            grpc: { port: 50052, service: liveness }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            grpc: { port: 50052, service: liveness }
            timeoutSeconds: 5
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            timeoutSeconds: 5
---
# Headless: its name stands for every ready tokenizer, and the routers choose among them.
apiVersion: v1
kind: Service
metadata:
  name: tokenizers
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: tokenizer }
  ports:
    - { name: grpc, port: 50052, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenizers
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: tokenizer }
