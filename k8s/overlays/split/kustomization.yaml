# The GPU overlay, with its workers kept for decode, and more workers for prefill behind the same Service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenyard
resources:
  - ../gpu
  - prefill.yaml
patches:
  - target: { kind: Deployment, name: worker }
    patch: |-
      - op: add
        path: /spec/selector/matchLabels/role
        value: decode
      - op: add
        path: /spec/template/metadata/labels/role
        value: decode
      - op: add
        path: /spec/template/spec/containers/0/args/1
        value: --role=decode
# Its pods are the same but for that argument.
replacements:
  - source: { kind: Deployment, name: worker, fieldPath: spec.template.spec }
    targets:
      - select: { kind: Deployment, name: prefill }
        fieldPaths: [spec.template.spec]
  - source: { kind: Deployment, name: prefill, fieldPath: spec.template.metadata.labels.role }
    targets:
      - select: { kind: Deployment, name: prefill }
        fieldPaths: [spec.template.spec.containers.0.args.1]
        options: { delimiter: "=", index: 1 }
