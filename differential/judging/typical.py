"""Errors over many elements: their root mean square and their bias, in a result and in each of its rows and blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opsem.differential.dtypes import Array, Shape
from opsem.differential.judging.oracle import Oracle
from opsem.reference.bounds.simulation import NARROWER

MARGIN = 3.0
"""A kernel may err this many times as much as the worst simulated one. Its formula may have nine times the steps."""
_GRADIENT_MARGIN = 4.0
"""Formulas for a gradient differ more in what they cancel."""
_FEWEST = 8
"""A group of fewer elements is left to the test of single elements."""
_FEWEST_DISCRETE = 4096
"""Among the rows of a large result, some have an exact tie that goes the other way, which is a whole step."""
_BLOCK = 32
"""The rows or columns of a block, as in the smallest tiles that kernels use."""
_CHUNK = 1 << 15
"""So many elements stay in the cache."""
_CAST = 0.35
"""The least part of a hidden cast's error that has to reach the result, for it to count."""
_ALIGNED = 0.6
"""The share of a right kernel's squared error that may lie along a cast's: an addition drops low bits too."""
_SCALED = 0.8
"""Errors of which this share lies along the result itself are a scaling."""
_CAST_ELEMENTS = 256
"""Fewer cannot show the direction of their errors."""
_CAST_UNITS = 8 * 0.43
"""The next format down has at least 3 bits fewer, and rounding errs by 0.43 units on average."""
_UNDERFLOWS = 4
"""So many of an element's last operations may each underflow."""


class Sums(NamedTuple):
    """One value for each group, of errors e and right values y. The first group is the whole result."""

    squares: Array
    """Σ e²"""
    products: Array
    """Σ e·y"""
    sizes: Array
    """Σ y²"""
    counts: Array

    @property
    def slopes(self) -> Array:
        return np.asarray(np.nan_to_num(self.products / self.sizes, posinf=0, neginf=0))


def _groups(shape: Shape) -> Iterator[tuple[int | None, int]]:
    """Each way to cut a result: along an axis, or None for each row, and how many of them go together."""
    size = math.prod(shape)
    for axis, length in enumerate(shape):
        for step in (1, _BLOCK):
            if length > step and size // length * step >= _FEWEST:
                yield axis, step
    if len(shape) > 2 and shape[-1] >= _FEWEST:
        yield None, 1


def _place(shape: Shape, group: int) -> tuple[int | slice, ...]:
    """The index of a group's elements."""
    for axis, step in _groups(shape) if group else ():
        count = math.prod(shape[:-1]) if axis is None else math.ceil(shape[axis] / step)
        if group > count:
            group -= count
        elif axis is None:
            return (*map(int, np.unravel_index(group - 1, shape[:-1])), slice(None))
        else:
            start = (group - 1) * step
            part = start if step == 1 else slice(start, min(start + step, shape[axis]))
            return tuple(part if k == axis else slice(None) for k in range(len(shape)))
    return ()


def _name(result: str, shape: Shape, group: int) -> str:
    def shown(part: int | slice) -> str:
        if isinstance(part, int):
            return str(part)
        return ":" if part.stop is None else f"{part.start}:{part.stop}"

    place = _place(shape, group)
    return f"{result}[{', '.join(map(shown, place))}]" if place else result


def sums(values: Array, centre: Array, are_errors: bool) -> Sums:
    """Elements that are not finite count for nothing."""
    shape = centre.shape or (1,)
    values, centre = values.reshape(-1, shape[-1]), centre.reshape(-1, shape[-1])
    rows, columns = np.empty((4, len(centre))), np.zeros((4, shape[-1]))
    rows[3], columns[3] = shape[-1], len(centre)
    height = max(1, _CHUNK // shape[-1])
    for start in range(0, len(centre), height):
        y, e = centre[start : start + height], values[start : start + height].astype(np.float64, copy=False)
        e = e if are_errors else e - y
        if not math.isfinite(e.sum() + y.sum()):
            is_finite = np.isfinite(e + y)
            e, y = np.where(is_finite, e, 0), np.where(is_finite, y, 0)
        for k, pair in enumerate(((e, e), (e, y), (y, y))):
            rows[k, start : start + height] = np.einsum("ij,ij->i", *pair)
            columns[k] += np.einsum("ij,ij->j", *pair)
    parts, boxed = [rows.sum(1, keepdims=True)], rows.reshape(4, *shape[:-1])
    for axis, step in _groups(shape):
        if axis is None or axis == len(shape) - 1:
            along = rows if axis is None else columns
        else:
            along = boxed.sum(tuple(k + 1 for k in range(len(shape) - 1) if k != axis))
        parts.append(along if step == 1 else np.add.reduceat(along, np.arange(0, along.shape[1], step), 1))
    return Sums(*np.concatenate(parts, 1))


class Typical:
    """The errors of result `k` beside those of the runs so far."""

    def __init__(self, oracle: Oracle, k: int, actual: Array) -> None:
        self.oracle, self.k, self.actual = oracle, k, actual
        self.own = sums(actual, oracle.centres[k], are_errors=False)
        self._left_out = 0
        fewest = min(_FEWEST_DISCRETE, actual.size) if oracle.is_large and oracle.are_discrete[k] else 0
        self._is_judged = self.own.counts >= fewest
        self._squares = np.zeros_like(self.own.squares)
        self._slopes: list[Array] = []
        self._cast = 0.0
        """The most that a run has erred in the direction of a hidden cast."""
        self._direction = self._cast_direction()

    def _cast_direction(self) -> Array | None:
        """None if the errors give no cause to look for a cast."""
        oracle, own = self.oracle, self.own
        if oracle.format not in NARROWER or oracle.is_large or oracle.are_discrete[self.k]:
            return None
        if self.actual.size < _CAST_ELEMENTS or own.squares[0] <= self._least_cast():
            return None
        errors, centre = (np.nan_to_num(x[self.k], posinf=0, neginf=0) for x in (oracle.cast_errors, oracle.centres))
        return np.asarray(errors - centre * (np.sum(errors * centre) / own.sizes[0]))  # a bias has its own test

    def _least_cast(self) -> float:
        unit = max(self.oracle.units.operation, self.oracle.units.result)
        return float((_CAST * _CAST_UNITS * unit) ** 2 * self.own.sizes[0])

    def _along_cast(self, errors: Array) -> float:
        return float(np.sum(np.nan_to_num(errors, posinf=0, neginf=0) * self._direction))

    def leave_out(self, marks: Array) -> None:
        if (count := int(np.count_nonzero(marks))) > self._left_out:
            self.actual, self._left_out = np.where(marks, np.nan, self.actual.astype(np.float64)), count
            self.own = sums(self.actual, self.oracle.centres[self.k], are_errors=False)

    def note(self, deviations: Array) -> None:
        run = sums(deviations, self.oracle.centres[self.k], are_errors=True)
        squares = run.squares
        if self.oracle.is_large:  # the groups vouch for each other, which saves runs
            squares = np.fmax(squares, run.sizes * (squares[0] / run.sizes[0]))
        self._squares = np.fmax(self._squares, squares)
        self._slopes.append(run.slopes)
        if self._direction is not None:
            self._cast = max(self._cast, abs(self._along_cast(deviations)))

    def complaint(self, result: str, leeway: float = 1.0) -> str | None:
        """What the runs do not explain. `leeway` allows for runs that are yet to come."""
        return self._biased(result, leeway) or self._noisy(result, leeway) or self._narrowed(result, leeway)

    def _underflow(self) -> Array:
        return np.asarray(_UNDERFLOWS * self.oracle.units.underflow * np.sqrt(self.own.counts))

    def _biased(self, result: str, leeway: float) -> str | None:
        own, runs = self.own, np.array(self._slopes or [0 * self._squares])
        mean = runs.mean(0)
        spread = np.abs(runs - mean).max(0)
        if self.oracle.is_large and len(runs) == 1:  # a slope is at most the relative error
            spread = np.sqrt(self._squares / own.sizes) / MARGIN
            if own.products[0] ** 2 > _SCALED * own.squares[0] * own.sizes[0]:  # that is no noise: further runs decide
                spread[0] = 0
        slack = self.oracle.bias + MARGIN * spread + self._underflow() / np.sqrt(own.sizes)
        # What runs share, such as truncation, a kernel may have twice over or not at all.
        allowed = slack + 2 * np.maximum(mean * np.sign(own.slopes), 0)
        is_beyond = np.abs(own.slopes) > allowed + (leeway - 1) * MARGIN * spread
        for group in np.flatnonzero(is_beyond & self._is_judged).tolist():
            if abs(own.slopes[group]) > MARGIN * leeway * self._unaveraged(group):
                return biased(_name(result, self.actual.shape, group), own.slopes[group], allowed[group])
        return None

    def _unaveraged(self, group: int) -> float:
        """The relative error that is left in a group's slope, as elements that should be equal may err alike."""
        some = np.ravel(self.oracle.centres[self.k][_place(self.actual.shape, group)])[:_CHUNK]
        return math.sqrt(self._squares[group] / self.own.sizes[group] / len(np.unique(some.astype(np.float32))))

    def _noisy(self, result: str, leeway: float) -> str | None:
        own = self.own
        floor = self.oracle.bias / 2 * np.sqrt(own.sizes) + self._underflow()
        # A bias that is allowed is no noise.
        shared = np.clip(own.slopes, -self.oracle.bias, self.oracle.bias)
        noise = np.sqrt(np.maximum(own.squares - shared * (2 * own.products - shared * own.sizes), 0))
        margin = _GRADIENT_MARGIN if self.oracle.is_gradient else MARGIN
        smallness = _FEWEST / np.maximum(own.counts, _FEWEST)  # one element may outweigh a small group
        simulated = margin * (1 + smallness) * np.sqrt(self._squares)
        for group in np.flatnonzero((noise > floor + leeway * simulated) & self._is_judged)[:1].tolist():
            given = math.sqrt(own.squares[group] / own.counts[group])
            explained = (floor + simulated)[group] / math.sqrt(own.counts[group])
            name = _name(result, self.actual.shape, group)
            return f"{name} is typically off by {given:.3g}, where rounding explains {explained:.3g}"
        return None

    def _narrowed(self, result: str, leeway: float) -> str | None:
        if self._direction is None:
            return None
        along = self._along_cast(self.actual.astype(np.float64) - self.oracle.centres[self.k])
        slight = _ALIGNED * min(self.own.squares[0], self._squares[0])
        if along <= max(slight, self._least_cast() + MARGIN * leeway * self._cast):
            return None
        return f"{result} is off as if a value on the way had been cast to {NARROWER[str(self.oracle.format)]}"


def share(fraction: float) -> str:
    if fraction >= 0.995:
        return f"{fraction:.0%}"
    return f"{100 * fraction:.2g}%" if fraction >= 1e-3 else f"{fraction:.2g}"


def biased(name: str, slope: float, allowed: float) -> str:
    way = "large" if slope > 0 else "small"
    return f"{name} is systematically {share(abs(slope))} too {way}, where rounding explains {share(allowed)}"
