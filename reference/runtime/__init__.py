"""The NumPy side of the interpreter. Nothing here knows a term.

A value on the grid is a scalar, or an array in which the axis at position p is dimension -1 - p, so that NumPy's
broadcasting lines values up. A dimension along which it does not vary may have size 1, or be missing.
Nothing here fails on an undefined term: it gives some value, which is unused.
"""
