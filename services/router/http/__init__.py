"""The HTTP front door, in OpenAI's dialect with vLLM's extra fields."""
