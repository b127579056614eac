"""Python numbers that are no sizes: flags, tuning, and those with an off value such as `window=-1`."""

import re
from functools import cache

import numpy as np

from opsem.differential.probing.axes import NAMES_SPLITS
from opsem.differential.probing.probes import Prober, Run

_LIMITS = (2, 4, 1)
"""One of these cuts something off in nearly any example."""
_PAST_ANY = 4096
"""Longer than a sequence that is spread over several axes, as over pages."""
_TINY = 1e-30
"""A formula gives the same here as at 0, unless it has a branch."""
_NAMES_A_TILE = re.compile(r"(?i:^(block|tile|chunk)(_size)?(_[a-z]|_kv)?$)|^B[TMNKV]$")
_TILES = (16, 64)
"""A matrix product on a GPU may need the first, and run out of shared memory past the second."""
_NO_FLAGS = (2, 3, 37)
"""A size or a count gives other results at one of these than at 0 and 1."""


class _Truth:
    """It stands for 0 or 1 in a test, but is no number."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.compared: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int):
            raise TypeError("it is compared with what is no constant")
        self.compared.add(int(other))
        return other == self.value


def is_flag(prober: Prober, name: str) -> bool:
    """Whether the reference only asks of an integer if it is set."""
    if prober.example[name] not in (0, 1):
        return False

    def is_same(a: Run, b: Run) -> bool:
        return a.work == b.work and a.is_like(b)

    off, on = (prober.changed(prober.base, {name: value}) for value in (0, 1))
    if not off or not on or off.shapes != on.shapes or is_same(off, on):
        return False
    if not all(is_same(prober.changed(prober.base, {name: _Truth(k)}), run) for k, run in enumerate((off, on))):
        return False
    others = (prober.changed(prober.base, {name: value}) for value in _NO_FLAGS)
    return all(is_same(run, on) or is_same(run, off) for run in others)


def modes(prober: Prober, name: str) -> list[int]:
    """The other values of a flag: 0 or 1, and each constant that the reference compares it with."""
    truths = [_Truth(0), _Truth(1)]
    for truth in truths:
        prober.changed(prober.base, {name: truth})
    return sorted({0, 1}.union(*[truth.compared for truth in truths]) - {prober.example[name]})


def tuning_values(name: str, given: int) -> list[int]:
    """For an integer that the reference ignores. Unless its name says that it tunes, it may state some size."""
    is_power = given & (given - 1) == 0  # which the kernel may need
    if NAMES_SPLITS.search(name):
        least, most = 1, max(2 * given, 8)
    elif _NAMES_A_TILE.search(name) and is_power and given > 1:
        least, most = min(given, _TILES[0]), max(given, _TILES[1])
    else:
        return []
    return [n for n in range(least, most + 1) if not is_power or n & (n - 1) == 0]


def off_value(given: int) -> int:
    return given if given < 0 else -1


def _taken(prober: Prober, name: str, value: float) -> Run:
    """The reference gives numbers, in the usual dtypes."""
    usual, run = prober.run(prober.base), prober.accepted(prober.arguments(prober.base, {name: value}))
    return run if run.dtypes == usual.dtypes and (usual.has_nan or not run.has_nan) else Run()


def limiting_value(prober: Prober, name: str) -> int | None:
    """If the integer's off value stands for no limit, a value that sets one."""
    off = off_value(prober.example[name])
    unlimited = _taken(prober, name, off)

    @cache
    def at(value: int) -> Run:
        return prober.changed(prober.base, {name: value})

    def is_whole(size: int) -> bool:
        if not at(size).is_like(unlimited) or (at(size + 1) and not at(size + 1).is_like(unlimited)):
            return False
        counts_from_the_end = at(off - 1).is_like(at(size - 1)) and not at(off - 1).is_like(unlimited)
        return not counts_from_the_end

    limit = next((n for n in _LIMITS if unlimited and _taken(prober, name, n) and not at(n).is_like(unlimited)), None)
    if limit is None or (prober.can_afford(prober.given) and not prober.changed(prober.given, {name: limit})):
        return None
    sizes = sorted({size for axis, size in prober.base.items() if axis.position is not None and size > limit})
    if at(limit + 1).work == at(limit).work:  # or so great a value might take all the memory there is
        sizes.append(_PAST_ANY)
    return limit if any(map(is_whole, sizes)) else None


def other_branch(prober: Prober, name: str) -> float | None:
    """0 for a positive float, or a positive one for a negative, if the reference then goes another way."""
    given = prober.example[name]
    other = 0.0 if given > 0 else -given
    usual, run = prober.run(prober.base), _taken(prober, name, other) if given else Run()
    if not run:
        return None
    if run.progress != usual.progress or run.work.keys() != usual.work.keys():
        return other
    near = prober.changed(prober.base, {name: _TINY}) if given > 0 else Run()
    is_finite = near and all(np.isfinite(x).all() for x in near.results or ())
    return other if is_finite and not near.is_like(run) else None
