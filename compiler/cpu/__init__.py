"""Steps on the CPU: vector loops through llvmlite, Numba's code generator, scheduled anew for each size."""
