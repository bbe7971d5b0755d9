# Each worker is a group of pods. The cluster needs the LeaderWorkerSet controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenyard
resources:
  - ../../base
  - worker.yaml
configurations:
  - name-references.yaml
labels:
  - pairs: { app.kubernetes.io/name: tokenyard }
patches:
  - patch: |-
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: worker, namespace: tokenyard }
  # Only a group's leader takes requests.
  - patch: |-
      apiVersion: v1
      kind: Service
      metadata: { name: workers, namespace: tokenyard }
      spec:
        selector: { leaderworkerset.sigs.k8s.io/worker-index: "0" }
