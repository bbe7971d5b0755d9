"""Loads a request's images from their URLs."""
