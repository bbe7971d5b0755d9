"""The HTTP API: the server, what every dialect shares, and a folder for each dialect."""
