"""Where a step's time went, from the traces of PyTorch's profiler."""
