"""Speculative decoding: guess a sequence's next tokens, and check them all in one step.

A guess is kept only if it is the very token that the model then samples, so no answer depends on anything here.
"""
