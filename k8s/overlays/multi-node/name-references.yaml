# Where a LeaderWorkerSet names a ConfigMap or a Secret, so that kustomize adds a generated one's hash there too.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
  - kind: Secret
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/env/valueFrom/secretKeyRef/name
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/env/valueFrom/secretKeyRef/name
