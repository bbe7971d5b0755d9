"""Turns generated tokens into text as they arrive, and finds stop strings in it."""
