apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: workers
  namespace: tokenyard
  labels: { app.kubernetes.io/name: tokenyard }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: worker }
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new worker takes minutes to load, and the queue stays long until it has.
        scaleUp:
          policies: [{ type: Pods, value: 2, periodSeconds: 120 }]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
  # Each threshold is for one worker, and the trigger that asks for more workers wins.
  triggers:
    - type: prometheus
      name: waiting
      metadata:
        serverAddress: &prometheus http://prometheus-operated.monitoring.svc:9090
        # Each router has its own queue, and they all report the same requests inside the workers.
        query: >-
          sum(tokenyard_requests_queued{namespace="tokenyard"})
          + max(vllm:num_requests_waiting{namespace="tokenyard"} - tokenyard_requests_queued{namespace="tokenyard"})
        threshold: "8"
        ignoreNullValues: "false"
    # A fleet that just keeps up has no queue, and must not shrink.
    - type: prometheus
      name: running
      metadata:
        serverAddress: *prometheus
        query: max(vllm:num_requests_running{namespace="tokenyard"})
        threshold: "64"
        ignoreNullValues: "false"
