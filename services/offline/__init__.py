"""Inference without a server to start: the `LLM` class and `tokenyard run-batch`."""
