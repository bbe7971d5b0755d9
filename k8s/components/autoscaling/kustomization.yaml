# Scales any overlay's workers on the queue. The cluster needs KEDA, and a Prometheus that scrapes the routers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
patches:
  # Or each apply would undo the scaling.
  - target: { name: worker }
    patch: |-
      - op: remove
        path: /spec/replicas
# The worker is a Deployment or a LeaderWorkerSet.
replacements:
  - source: { name: worker, fieldPath: apiVersion }
    targets:
      - select: { kind: ScaledObject }
        fieldPaths: [spec.scaleTargetRef.apiVersion]
  - source: { name: worker, fieldPath: kind }
    targets:
      - select: { kind: ScaledObject }
        fieldPaths: [spec.scaleTargetRef.kind]
