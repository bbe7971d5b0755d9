"""Rules about requests that two services must apply in the same way."""
