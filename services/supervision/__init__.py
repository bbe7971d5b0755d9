"""The services' processes: starting, watching, restarting and ending them, and saying why one ended."""
