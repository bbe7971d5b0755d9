"""Finds workers and tokenizers, and keeps a stream open to each."""
