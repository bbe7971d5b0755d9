"""Fits a conversation to what a chat template can write, so that each of its texts reaches the prompt."""
