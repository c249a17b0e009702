"""What every layer shares: errors, stamps, tensors, archives, kernels and threads. Internal."""
