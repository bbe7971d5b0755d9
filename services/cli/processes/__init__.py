"""The services' processes: starting, watching and ending them, and saying why one ended."""
