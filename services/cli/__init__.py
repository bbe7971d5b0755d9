"""The `tokenyard` command: its arguments and its commands."""
