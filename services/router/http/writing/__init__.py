"""JSON responses and server-sent events, written so that a long one holds up no other stream."""
