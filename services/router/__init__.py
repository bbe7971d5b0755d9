"""The router: the HTTP and gRPC APIs, the queue, and the record of each live request. It imports no torch."""
