"""Turns a text or a chat into the token ids of a prompt."""
