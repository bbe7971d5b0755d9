"""What two services must read alike from a request."""
