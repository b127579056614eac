"""Valid arguments for an operator, built from its requirements.

A `Domain` narrows the operator. A `Frame` fixes its ranks and axes, the `Solver` finds sizes, and fills and `Rule`s give
the entries. A `Space` holds the frames of a domain, and the `Schedule` says which cases a check runs.
"""
