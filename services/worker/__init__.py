"""The worker: weights, the KV cache, the step loop and sampling."""
