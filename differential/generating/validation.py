"""Arguments that break one requirement, made by changing one thing in valid ones."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from opsem.differential.cases import Case, built
from opsem.differential.dtypes import DType, is_float
from opsem.differential.generating.frames import Recipe
from opsem.differential.generating.space import Space
from opsem.reference.calls import Call
from opsem.spec import SpecError

_EACH = 24
"""How many inputs are tried for each requirement: it may have several ends, and a kernel may check only one."""


def breaches(space: Space, dtype: DType, random: Random) -> list[list[tuple[Case, str]]]:
    """For each requirement, cases in which it is the first to fail, each with the reference's complaint."""
    found: dict[str, list[tuple[Case, str]]] = {}
    for frame in space.typical[:4]:
        sizes = space.sized(frame, {}, (2, 3, 4), 1000, dtype, random)
        if sizes is None or (case := built(space.op, frame, sizes, Recipe(dtype, "counting", 0))) is None:
            continue
        for name, value in case.arguments.items():
            for changed in _changes(value, max([2, *map(abs, sizes.values())])):
                broken = replace(case, arguments={**case.arguments, name: changed}, origin=None)
                try:
                    Call(space.op, *broken.args, **broken.options)
                except SpecError as error:
                    label = str(error).partition("\n")[0]
                    if "\n  given: " in str(error) and len(found.setdefault(label, [])) < _EACH:
                        found[label].append((broken, str(error)))
    return list(found.values())


def _numbers(value: Any, largest: int) -> list[Any]:
    """Nearest first, so that the first breach on each side is just past the limit."""
    if isinstance(value, float):
        return [0.0, -1.0]
    return sorted(range(-int(largest) - 2, int(largest) + 3), key=lambda other: abs(other - value))[1:]


def _changes(value: Any, largest: int) -> Iterator[Any]:
    if type(value) in (int, float):
        yield from _numbers(value, largest)
    elif type(value) in (tuple, list):
        for k, item in enumerate(value):
            yield from (type(value)([*value[:k], changed, *value[k + 1 :]]) for changed in _changes(item, largest))
        yield from (value[:-1], value + (value[-1:] or type(value)([1]))) if value or type(value) is tuple else ()
    elif type(value) is np.ndarray:
        for number in _numbers(value.flat[-1].item(), largest) if value.size and value.dtype.kind != "b" else ():
            array = value.copy()
            array.flat[-1] = number if is_float(value.dtype) else np.array(number).astype(value.dtype)
            yield array
        shape = value.shape
        for axis, size in enumerate(shape):
            yield from (np.resize(value, (*shape[:axis], n, *shape[axis + 1 :])) for n in (size + 1, 1, 0) if n != size)
        yield from (np.resize(value, other) for other in ((1, *shape), (*shape, 2), shape[1:], ()) if other != shape)
