# A pod that a policy selects takes no connection but those listed. Outgoing ones, such as downloads, are not limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: routers
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: router }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }, { port: grpc }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenizers
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: tokenizer }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: router }
      ports: [{ port: grpc }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: router }
      ports: [{ port: grpc }]
    # They fetch blocks of the KV cache from each other, and every rank after the first has a random port for that.
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: tokenyard, app.kubernetes.io/component: worker }
      ports: [{ protocol: TCP }]
