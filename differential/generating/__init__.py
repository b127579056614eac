"""Valid arguments for an operator, built from its requirements.

A `Domain` narrows the operator, and a `Frame` fixes its ranks and axes. The `Solver` then finds sizes, and fills and
rules give the elements. A `Space` holds the frames of a domain, and the `Schedule` says which cases a check runs.
"""
