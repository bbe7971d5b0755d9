"""What models are made of. A layer declares its tensors, how ranks split them, its cache and its forward pass."""
