"""Decides which worker and which tokenizer get each answer, and moves answers when one of them fails."""
