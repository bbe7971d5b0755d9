"""Every op in plain torch: the oracle for our kernels, and the way to run where they cannot."""
