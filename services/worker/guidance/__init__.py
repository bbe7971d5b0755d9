"""What an answer may say next: grammars, bad words and `min_tokens`, as a mask for each step."""
