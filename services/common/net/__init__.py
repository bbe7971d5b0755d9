"""Ports, gRPC servers and channels, API keys, TLS and traces."""
