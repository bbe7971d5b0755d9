"""Runs the services' processes: starts them, detects hangs, restarts them, and explains why one ended."""
