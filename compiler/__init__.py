"""Kernels compiled from terms: lowered to `steps`, run by a `host`, and written as Python for Numba."""
