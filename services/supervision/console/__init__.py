"""What a user sees: log lines, progress bars, the ready message, and the log file that a diagnosis names."""
