"""Prometheus metrics, traces and the request log."""
