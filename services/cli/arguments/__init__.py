"""Reading a command line, as vLLM's is written."""
