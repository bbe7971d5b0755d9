"""From safetensors headers to a plan, and from the plan to weights in memory."""
