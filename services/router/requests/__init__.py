"""What both APIs call: admission, validation, and turning a request into prompts that a worker can run."""
