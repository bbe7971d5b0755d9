"""OpenAI's Responses API, which Codex, the Agents SDK and most agent frameworks speak."""
