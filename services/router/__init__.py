"""The router: both front doors, the queue, and the record of each live request. It imports no torch."""
