"""Window partitioning, resampling, attention, and the graph operator with its kernels."""
