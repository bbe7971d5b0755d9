"""OpenAI's chat and completions API, with vLLM's extra fields and routes."""
