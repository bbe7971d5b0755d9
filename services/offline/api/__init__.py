"""The `LLM` class, with vLLM's parameters and results."""
