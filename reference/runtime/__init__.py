"""What generated programs call.

A value on the grid is a scalar, or an array with one dimension for each axis position. A dimension along which
it does not vary may have size 1. Nothing here fails on an undefined term: it gives some value, which is unused.
"""
