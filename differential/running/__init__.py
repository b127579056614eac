"""Calling a kernel: in its library's arrays, in awkward memory layouts, here or in a worker process."""
