"""The worker's entry point, and its ranks' processes."""
