"""Loops on the CPU, through Numba."""
