"""The KV cache manager: which blocks hold which tokens of which layers. It touches no tensor."""
