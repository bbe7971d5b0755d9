"""The three services, started for one caller alone, and the requests that it sends them."""
