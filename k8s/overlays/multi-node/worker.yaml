# Two groups, each of two pods with two GPUs. Keep -tp times -pp equal to `size` times a pod's GPUs.
# Every pod runs the same command: the controller's LWS_ variables tell it its place.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: worker
spec:
  replicas: 2
  # A leader is not ready until the others have joined, so they must not wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    # When a rank fails, every pod's container ends by itself and the kubelet starts it again. The pods stay, and so do
    # the diagnosis and the download. The default policy would delete them, and begin again with no back-off.
    restartPolicy: None
    workerTemplate:
      metadata: &metadata
        labels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
      spec: &pod
        # Longer than the pause below and --shutdown-timeout, for the answers that no other group can take.
        terminationGracePeriodSeconds: 660
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          seccompProfile: { type: RuntimeDefault }
        tolerations:
          - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
        containers:
          - &container
            name: tokenyard
            image: tokenyard-worker-cuda
            imagePullPolicy: IfNotPresent
            args:
              - worker
              - $(MODEL)
              - --host=0.0.0.0
              - --port=50053
              - --device=cuda
              - --tensor-parallel-size=2
              - --pipeline-parallel-size=2
            envFrom:
              - configMapRef: { name: model }
              - configMapRef: { name: settings }
            env:
              - name: VLLM_API_KEY
                valueFrom:
                  secretKeyRef: { name: tokenyard, key: VLLM_API_KEY, optional: true }
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: { name: tokenyard, key: HF_TOKEN, optional: true }
              - name: AWS_ACCESS_KEY_ID
                valueFrom:
                  secretKeyRef: { name: tokenyard, key: AWS_ACCESS_KEY_ID, optional: true }
              - name: AWS_SECRET_ACCESS_KEY
                valueFrom:
                  secretKeyRef: { name: tokenyard, key: AWS_SECRET_ACCESS_KEY, optional: true }
            resources:
              # The storage is for the whole model, which every pod downloads to its node's disk.
              requests: { cpu: "4", memory: 16Gi, ephemeral-storage: 64Gi }
              limits: { memory: 32Gi, nvidia.com/gpu: 2 }
            lifecycle:
              # A LeaderWorkerSet has no minReadySeconds. So an old group serves on until the routers have found the
              # new one, through a DNS that caches for 30 s. Every pod pauses, since SIGTERM to any stops the group.
              preStop:
                sleep: { seconds: 40 }
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: { drop: [ALL] }
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
              - { name: cache, mountPath: /cache }
              - { name: tmp, mountPath: /tmp }
              - { name: shm, mountPath: /dev/shm }
        volumes:
          - { name: cache, emptyDir: {} }
          - { name: tmp, emptyDir: {} }
          - name: shm
            emptyDir: { medium: Memory, sizeLimit: 2Gi }
    # The same pod, with the port and the probes that only a leader has.
    leaderTemplate:
      metadata: *metadata
      spec:
        <<: *pod
        containers:
          - <<: *container
            ports:
              - { name: grpc, containerPort: 50053 }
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
