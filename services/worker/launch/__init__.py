"""The worker's entry point, and the processes of its ranks. Start with main.py."""
