"""The `tokenyard` command, and the supervisor behind `tokenyard serve`."""
