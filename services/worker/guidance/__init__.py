"""Guided decoding: turns grammars, bad words, `min_tokens` and thinking budgets into a token mask for each step."""
