"""Speculative decoding: draft a sequence's next tokens cheaply, and verify them all in one step.

A draft token is kept only if it is the very token that the model then samples, so no answer depends on anything here.
"""
