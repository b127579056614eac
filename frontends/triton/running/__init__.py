"""Running Triton's IR on NumPy, many programs at once, with every access checked."""
