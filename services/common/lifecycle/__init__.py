"""How a service's process reports what it is doing, and how it is asked to end."""
