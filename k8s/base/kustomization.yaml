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
  - target: { kind: Deployment, name: tokenizer|worker }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/envFrom/0
        value: { configMapRef: { name: model } }
labels:
  - pairs: { app.kubernetes.io/name: tokenyard }
# Their names end in a hash, so a change replaces the pods that read them.
configMapGenerator:
  # Every pod's environment.
  - name: settings
  # The routers do not read this one, since replacing them would cut the long answers that a rollout keeps.
  # To change MODEL under load, give it TOKENYARD_SERVED_MODEL_NAME too, from the start.
  - name: model
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
