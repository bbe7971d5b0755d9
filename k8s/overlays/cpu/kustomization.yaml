apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: { kind: Deployment, name: worker }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --device=cpu
      # The worker takes its number of threads and the size of its KV cache from the limits.
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          # The storage is for the model, which is downloaded to the node's disk.
          requests: { cpu: "2", memory: 4Gi, ephemeral-storage: 8Gi }
          limits: { cpu: "2", memory: 4Gi }
