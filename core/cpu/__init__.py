"""The CPU runtime: threads, compiling kernels, and mathematics that is the same on every CPU."""
