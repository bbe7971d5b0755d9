"""A checkpoint's config and headers, their match with a model's parameters, and the reading of its weights."""
