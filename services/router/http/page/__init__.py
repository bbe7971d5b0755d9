"""The chat page that is served at `/`."""
