"""Models: the built-in families, those that run on transformers' code, and what start-up needs of either."""
