"""Writes and checks the grammars that a worker holds answers to."""
