"""The commands. `router`, `tokenizer` and `worker` have no file here: each service has its own entry point."""
