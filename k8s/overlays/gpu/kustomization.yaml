apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - { name: tokenyard-worker, newName: tokenyard-worker-cuda }
patches:
  - target: { kind: Deployment, name: worker }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --device=cuda
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          # The storage is for the model, which is downloaded to the node's disk.
          requests: { cpu: "2", memory: 8Gi, ephemeral-storage: 32Gi }
          limits: { memory: 16Gi, nvidia.com/gpu: 1 }
      - op: add
        path: /spec/template/spec/tolerations
        value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      # An update that started the new pod first would wait for a spare GPU.
      - op: replace
        path: /spec/strategy/rollingUpdate
        value: { maxSurge: 0, maxUnavailable: 1 }
