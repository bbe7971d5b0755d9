"""Our own C++ kernels. This back end imports no torch."""
