"""Vision towers: from an image's slices to the rows that stand in for its tokens' embeddings.

A tower's parameters are planned, loaded and held like the decoder's, on rank 0. It runs beside the step loop.
"""

from .encoder import new_encoder

__all__ = ["new_encoder"]
