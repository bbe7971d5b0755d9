apiVersion: v1
kind: Namespace
metadata:
  name: tokenyard
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement sees only pods. This tells whoever applies a Deployment that its pods would be refused.
    pod-security.kubernetes.io/warn: restricted
