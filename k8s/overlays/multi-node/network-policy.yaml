# Ranks meet on the leader's port 29501, then connect to each other on any port. A policy cannot say "of the same
# group", so this lets in the pods of every group.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ranks
spec:
  podSelector:
    matchLabels: &worker { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: { matchLabels: *worker }
      ports: [{ protocol: TCP }]
