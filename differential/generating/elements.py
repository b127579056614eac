"""Tensors whose elements are built to meet limits, totals, order and distinctness."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import Generator

from opsem.differential.dtypes import Array, DType, Shape, bits, is_float, limits
from opsem.differential.generating.fills import INDEX_STYLES
from opsem.differential.generating.solver import Values, formula, leaves
from opsem.reference.program import Program
from opsem.spec.terms import ZERO, Term

type Evaluate = Callable[[Term], Any]
"""The value of a term over the sizes and the tensors that are already built."""

_PADDED = 0.4
"""The share of cases whose unused elements are just out of range, as -1 pads a table of indices."""


@dataclass(frozen=True)
class Limit:
    value: Term
    """A scalar, or a tensor with a limit for each element."""
    is_lower: bool
    region: tuple[Term | None, ...] = ()
    """The coordinate on each axis, or None for the whole axis."""

    def where(self, evaluate: Evaluate) -> tuple[slice, ...]:
        return tuple(slice(k := evaluate(c), k + 1) if c else slice(None) for c in self.region)


@dataclass
class Rule:
    """What is required of one tensor's elements."""

    limits: list[Limit] = field(default_factory=list)
    totals: list[tuple[Limit, tuple[int, ...]]] = field(default_factory=list)
    """Limits on the sums over some axes."""
    exempt: list[Term] = field(default_factory=list)
    """Values that are let off the limits."""
    excluded: list[Term] = field(default_factory=list)
    """Values that no element may have."""
    axis: int | None = None
    """The axis along which elements are sorted, distinct, or both."""
    direction: int = 0
    """1 for ascending, -1 for descending, 0 for any order."""
    distinct: bool = False
    is_flat: bool = False
    """Whether that holds of all its elements together, and not only along the axis."""
    floor: Term | None = None
    """A sorted vector, if this one has to rise at least as much at each step."""
    links: Term | None = None
    """If a vector is only sorted within segments: at each position, how often it is compared with the next."""

    unused: Term | None = None
    """Which elements are let off the limits."""

    def range(self, shape: Shape, evaluate: Evaluate, low: Any, high: Any) -> tuple[Any, Any]:
        ends = [high, low]
        for limit in self.limits:
            value, tighter = evaluate(limit.value), np.maximum if limit.is_lower else np.minimum
            if any(limit.region) and not self.direction:
                ends[limit.is_lower] = array = np.array(np.broadcast_to(ends[limit.is_lower], shape))
                region = limit.where(evaluate)
                array[region] = tighter(array[region], value)
            elif not any(limit.region) or (ZERO in limit.region) == (limit.is_lower == (self.direction > 0)):
                ends[limit.is_lower] = tighter(ends[limit.is_lower], value)
        return ends[1], ends[0]

    def drawn(self, shape: Shape, dtype: DType, evaluate: Evaluate, rng: Generator, style: str, wild: bool) -> Array:
        """Integers. Where nothing limits them they are small, or if `wild`, now and then as large as can be."""
        if 0 in shape:
            return np.zeros(shape, dtype)
        info = limits(dtype)
        least, most = max(info.min, -(2**63) + 1), min(info.max, 2**63 - 2)
        low, high = self.range(shape, evaluate, least, most)
        span = int(rng.choice((2, 5, 5, 40, 2**16, 2**61) if wild else (2, 3, 6))) + self.distinct * max((0, *shape))
        for limit, axes in self.totals:
            span = 2 * abs(evaluate(limit.value)) // max(1, math.prod(shape[axis] for axis in axes)) + 1
        bottom = np.where(low == least, np.maximum(np.minimum(high, 0) - span, least), low)
        top = np.where(high == most, np.minimum(np.maximum(bottom, 0) + span, most), high)
        if self.direction and style == "shuffled":  # once sorted, it would be "ascending" again
            style = "uniform"
        array = self.fitted(INDEX_STYLES[style](rng, shape, bottom, np.maximum(top, bottom)), evaluate, rng)
        for value in dict.fromkeys(self.exempt):
            is_exempt = np.asarray(rng.random(shape) < rng.choice((0, 1) if style == "equal" else (0, 0.3, 0.3)))
            if style != "equal":  # with every label ignored, a mean is NaN and shows nothing
                is_exempt.flat[rng.integers(is_exempt.size)] = False
            array = np.where(is_exempt, evaluate(value), array)
        if self.unused is not None and rng.random() < _PADDED and np.min(low) > least:
            array = np.where(self._is_unused(shape, evaluate), low - 1, array)
        return array.astype(dtype)

    def fitted(self, array: Array, evaluate: Evaluate, rng: Generator) -> Array:
        """The array, changed as little as will make it follow the rule."""
        if not array.size or self == _FREE:
            return array
        dtype, floats = array.dtype, is_float(array.dtype)
        given = array = array.astype(np.float64 if floats else np.int64)
        low, high = self.range(array.shape, evaluate, *((-math.inf, math.inf) if floats else (-(2**63), 2**63 - 1)))
        if floats:
            array = _reflected(array, low, high, dtype)
        else:
            low, high = _whole(low, np.ceil), _whole(high, np.floor)
        array = np.asarray(np.clip(array, low, high))
        for value in map(evaluate, self.excluded):
            array = np.where(array == value, np.where(value + 1 <= high, value + 1, value - 1), array)
        if self.floor is not None and (np.diff(array - (floor := evaluate(self.floor))) < 0).any():
            array = floor + np.sort(array) * (np.min(high) - floor[-1]) // max(np.min(high), 1)
        for limit, axes in self.totals:
            least = np.max(low) if np.max(low) > -(2**62) else None
            array = _totalled(array, least, evaluate(limit.value), limit, axes)
        if self.axis is not None:
            array = array.astype(dtype).astype(array.dtype)
            if self.links is not None and not self.distinct:
                segments = np.cumsum(np.append(False, evaluate(self.links)[:-1] == 0))
                array = array[np.lexsort((array if self.direction > 0 else -array, segments))]
            else:
                array = self._arranged(array, np.min(high), dtype)
            for limit in self.limits:
                if any(limit.region):
                    region = limit.where(evaluate)
                    array[region] = (np.maximum if limit.is_lower else np.minimum)(array[region], evaluate(limit.value))
        for value in self.exempt:
            array = np.where(given == evaluate(value), given, array)
        array = np.where(self._is_unused(array.shape, evaluate) & (given < low), given, array)
        return array.astype(dtype)

    def _is_unused(self, shape: Shape, evaluate: Evaluate) -> Any:
        marks = False if self.unused is None else evaluate(self.unused)
        return marks if np.shape(marks) == shape else False

    def _arranged(self, array: Array, high: Any, dtype: DType) -> Array:
        assert self.axis is not None
        array = np.ascontiguousarray(array)
        lines = array.reshape(-1) if self.is_flat else np.moveaxis(array, self.axis, -1)
        order = np.argsort(lines, kind="stable")
        ascending = np.take_along_axis(lines, order, -1)
        if self.distinct and is_float(dtype):
            places = _spread_apart(_places(ascending.astype(dtype)), _places(np.asarray(high, dtype)))
            ascending = np.copysign(np.abs(places).astype(f"u{dtype.itemsize}").view(dtype).astype(float), places)
        elif self.distinct:
            ascending = _spread_apart(ascending, high)
        if self.direction:
            lines[...] = ascending[..., :: self.direction]
        else:
            np.put_along_axis(lines, order, ascending, -1)
        return array


_FREE = Rule()


def _spread_apart(ascending: Array, high: Any) -> Array:
    steps = np.arange(ascending.shape[-1])
    return np.asarray(np.minimum(np.maximum.accumulate(ascending - steps, -1), high - steps[-1]) + steps)


def _places(floats: Array) -> Array:
    """How many numbers of its dtype each one is from 0."""
    return np.asarray(bits(np.asarray(np.abs(floats))).astype(np.int64) * np.where(floats < 0, -1, 1))


def _whole(limit: Any, rounding: np.ufunc) -> Any:
    is_real = np.asarray(limit).dtype.kind == "f"
    return rounding(np.clip(limit, -(2.0**62), 2.0**62)).astype(np.int64) if is_real else limit


def _reflected(array: Array, low: Any, high: Any, dtype: DType) -> Array:
    """Reals reflected into a range, so that they stay varied, and clear of an end that the dtype cannot hold."""
    array = np.where(np.isnan(array), 1.0, array)
    width = np.minimum(high - low, 1e300)
    inward = np.where(array < low, low + (low - array) % width, high - (array - high) % width)
    array = np.where((low <= array) & (array <= high), array, inward).astype(dtype).astype(np.float64)
    middle = np.where(np.isfinite(high - low), (low + high) / 2, np.clip(0.0, low + 1, high - 1))
    return np.where((low <= array) & (array <= high), array, middle)


def _totalled(array: Array, least: int | None, total: int, limit: Limit, axes: tuple[int, ...]) -> Array:
    """Each line whose sum is past the limit is rescaled to meet it."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    lines = moved.reshape(-1, math.prod(array.shape[axis] for axis in axes))
    least = min(0, int(lines.min()), total) if least is None else least
    shares = (lines - least).astype(np.float64)
    shares[:, -1] += shares.sum(1) == 0
    cuts = np.rint(shares.cumsum(1) / shares.sum(1, keepdims=True) * (total - least * lines.shape[1]))
    past = lines.sum(1, keepdims=True) < total if limit.is_lower else lines.sum(1, keepdims=True) > total
    moved[...] = np.where(past, np.diff(cuts, prepend=0).astype(np.int64) + least, lines).reshape(moved.shape)
    return array


@lru_cache(maxsize=1 << 12)
def _program(variables: tuple[Term, ...], term: Term) -> Program:
    return Program(variables, [term])


def evaluator(variables: tuple[Term, ...], sizes: Values, values: Values, dtype: DType) -> Evaluate:
    def evaluate(term: Term) -> Any:
        if leaves(term) <= sizes.keys():
            return formula(term)(sizes)
        return _program(variables, term)(*[values[given] for given in variables], dtype=dtype)[0]

    return evaluate
