# What the overlays share. Apply one of them: this gives the worker no device and no resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenyard
resources:
  - namespace.yaml
  - router.yaml
  - tokenizer.yaml
  - worker.yaml
  - network-policy.yaml
patches:
  - path: every-pod.yaml
    target: { kind: Deployment }
labels:
  - pairs: { app.kubernetes.io/name: tokenyard }
# Every pod's environment. Its name ends in a hash, so a change replaces the pods.
configMapGenerator:
  - name: settings
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
