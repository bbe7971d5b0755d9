"""Images: from the URLs in a request to bytes, and the memory that they take."""
