"""The tokenizer: chat templates, tokens, incremental text and stop strings. It runs without torch."""
