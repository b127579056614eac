"""Saying which element of a result is wrong."""

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.dtypes import Array, bits, converted


def first_wrong(
    name: str, wrong: Array | None, expected: Array, actual: Array, allowed: Array | None = None
) -> Flaw | None:
    if wrong is None or not wrong.any():
        return None
    place = int(np.argmax(wrong))
    return wrong_element(
        name, expected, actual, place, int(wrong.sum()), 0.0 if allowed is None else allowed.flat[place]
    )


def wrong_element(name: str, expected: Array, actual: Array, place: int, count: int, allowed: float) -> Flaw:
    """`place` counts in row-major order, and `count` elements are wrong in all."""
    index = tuple(map(int, np.unravel_index(place, actual.shape)))
    right, given = converted(expected[index], actual.dtype)[()], actual[index]
    limit = float(allowed) if np.isfinite(np.float64(right) + allowed) else 0.0
    shown = [str(right), str(given)]
    if shown[0] == shown[1]:
        shown = [f"{value} (bits {bits(np.asarray(value))[()]:#x})" for value in (right, given)]
    message = f"{name}[{', '.join(map(str, index)) or '()'}] should be {shown[0]}, but is {shown[1]}"
    if limit and np.isfinite(given):
        message += f": off by {abs(float(given) - float(expected[index])):.3g}, where rounding explains {limit:.3g}"
    if actual.size > 1:
        message += f" ({count} of {actual.size} elements wrong)"
    return Flaw("wrong value", message, name, index, right.item(), given.item(), limit)
