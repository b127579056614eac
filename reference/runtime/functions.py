"""The error function, which NumPy lacks. SciPy would be a large dependency for it alone."""

import math
from functools import cache
from typing import Any

import numpy as np

from opsem.reference.dtypes import Array

_NODES = 4096
"""Of the table, in each unit. Four terms then leave an error below 2⁻⁵⁵ of the value."""
_LAST = 6.0
"""From here on, erf rounds to 1."""


@cache
def _series() -> tuple[Array, ...]:
    """Taylor's coefficients at each node, highest first, for steps that are counted in nodes."""
    x = np.arange(_LAST * _NODES + 1) / _NODES
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x) / _NODES
    values = np.array(list(map(math.erf, x.tolist())))
    return slope * (2 * x * x - 1) / 3 / _NODES**2, -slope * x / _NODES, slope, values


def erf(value: Any) -> Any:
    """Taylor's series about the nearest node."""
    value = np.asarray(value).T  # `take` wants C's order, and on the grid a tensor has Fortran's
    scaled = np.minimum(np.abs(value, order="C"), _LAST) * _NODES
    node = np.rint(scaled)
    step, index = scaled - node, node.astype(np.intp)
    highest, *lower = _series()
    total = highest.take(index, mode="clip")
    for coefficients in lower:
        total *= step
        total += coefficients.take(index, mode="clip")
    return np.copysign(total, value).T
