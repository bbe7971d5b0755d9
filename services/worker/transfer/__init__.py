"""Copies blocks of the KV cache between workers."""
