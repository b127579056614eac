"""Triton kernels without a GPU: their IR is read, run on NumPy, and turned into claims to prove."""
