"""Tensor and pipeline parallelism: one replica as a group of ranks, each a process with a share of the model."""
