apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  progressDeadlineSeconds: 3600  # A new pod downloads the model.
  # A cluster's DNS caches a name for 30 s, and the routers must find a new pod before the next old one stops.
  minReadySeconds: 40
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: &worker { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: *worker
    spec:
      # Longer than its --shutdown-timeout, for the answers that no other worker can take.
      terminationGracePeriodSeconds: 620
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *worker }
      containers:
        - name: tokenyard
          image: tokenyard-worker
          args: [worker, $(MODEL), --host=0.0.0.0, --port=50053]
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
            - { name: grpc, containerPort: 50053 }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
          # It is live while it loads, so no limit here depends on the model's size.
          startupProbe:
            grpc: { port: 50053, service: liveness }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            grpc: { port: 50053, service: liveness }
            timeoutSeconds: 5
          readinessProbe:
            grpc: { port: 50053 }
            periodSeconds: 2
            timeoutSeconds: 5
      volumes:
        # Ranks on one machine meet here. What they use counts against the memory limit.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
# Headless: its name stands for every ready worker, and the routers choose among them.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
  ports:
    - { name: grpc, port: 50053, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: workers
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
