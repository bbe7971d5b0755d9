"""From a model's name to an engine: the checks, the memory plan, and loading."""
