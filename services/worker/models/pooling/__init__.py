"""Pooling models, which give one row for each input: an embedding, a reranker's score, or the classes' scores."""
