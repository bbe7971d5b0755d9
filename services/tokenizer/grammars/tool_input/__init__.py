"""A tool's own Lark grammar for its input, rewritten so that it can stand inside the grammar of a call."""
