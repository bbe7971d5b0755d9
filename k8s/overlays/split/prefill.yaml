apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
  labels: { app.kubernetes.io/name: tokenyard }
spec:
  replicas: 1
  progressDeadlineSeconds: 3600
  minReadySeconds: 40
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker, role: prefill }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker, role: prefill }
    spec: {}  # kustomization.yaml copies it from the decode workers.
