"""Reads a chat's messages, its tools and the JSON in them into plain Python data."""
