"""The routes of pooling models, in vLLM's shapes: OpenAI's embeddings, Jina's and Cohere's rerank, score, classify."""
