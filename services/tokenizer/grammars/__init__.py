"""Writes and checks the grammars for structured output and tool calls. A worker enforces them."""
