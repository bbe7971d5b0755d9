"""The tokenizer: chat templates, tokens, incremental text, parsers and grammars. It runs without torch."""
