"""What the dialects share as they translate: sampling fields, conversations, tools, and the parts of an answer."""
