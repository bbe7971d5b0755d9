"""`tokenyard run-batch`, which answers a file of requests."""
