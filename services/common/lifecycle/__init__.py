"""How a service's process reports what it is doing, how a hang is detected, and how the process is asked to end."""
