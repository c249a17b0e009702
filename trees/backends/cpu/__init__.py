"""The backend whose buffers are NumPy arrays, and whose kernels are compiled by Numba."""
