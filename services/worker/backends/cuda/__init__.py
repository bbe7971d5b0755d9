"""Our CUDA kernels, on torch's tensors. Nothing is imported here: `driver` must work before torch is."""
