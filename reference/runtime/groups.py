"""Points sorted by their keys, once, to answer any number of counts and look-ups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from opsem.reference.dtypes import FLOAT64, FLOATS, INT64, Array
from opsem.reference.runtime.numbers import LIMIT, clipped, integers, is_within, magnitude, select, span, unbounded
from opsem.reference.runtime.reductions import Extents, Monoid, accumulator, neutral, spread
from opsem.reference.runtime.tensors import SMALL, along, coordinates, ends_of, read, room

_Finder = Callable[[Any], tuple[Any, Any]]
"""Gives the number of each value, and whether the value has one."""


def comparable(value: Any, is_mirrored: bool = False) -> Array:
    """In a dtype that NumPy sorts, and negated if mirrored."""
    array = integers(value) if isinstance(value, int) else np.asarray(value)
    if array.dtype is INT64 and not is_mirrored:
        return array
    if array.dtype in FLOATS:
        array = array.astype(FLOAT64, copy=False)
    elif array.dtype.kind in "iu":
        array = integers(array)
        array = unbounded(array) if is_mirrored and magnitude(array) > LIMIT else array
    return np.asarray(-array, array.dtype) if is_mirrored else array


def _numbered(values: Array, most: int) -> tuple[Array, int, _Finder]:
    """Equal values get equal numbers. Gives these, a count above them all, and the way to number other values."""
    if values.dtype == INT64:
        low, high = span(values)
        low = 0 if 0 <= low and high < most else low
        if high - low < most:

            def shifted(wanted: Any) -> tuple[Any, Any]:
                if type(wanted) is int:
                    return (wanted - low, True) if low <= wanted <= high else (0, False)
                if wanted.dtype == INT64 and not low and is_within(wanted, high + 1):
                    return wanted, True
                nearest = np.asarray(np.fmin(np.fmax(wanted, low), high)).astype(INT64, copy=False)
                return nearest - low if low else nearest, nearest == wanted

            return values - low if low else values, high - low + 1, shifted
    distinct, numbers = np.unique(values, return_inverse=True)

    def searched(wanted: Any) -> tuple[Any, Any]:
        if type(wanted) is int:
            wanted = integers(wanted)
        elif wanted is values:
            return numbers, wanted == wanted
        found = np.minimum(np.searchsorted(distinct, wanted), len(distinct) - 1)
        return found, distinct[found] == wanted

    return numbers.reshape(values.shape), len(distinct), searched


def _stable_order(codes: Array, count: int) -> Array:
    if codes.size <= 128:
        return codes.argsort(kind="stable")
    if count <= 1 << 16:  # NumPy sorts these by radix
        return codes.astype(np.uint8 if count <= 1 << 8 else np.uint16).argsort(kind="stable")
    bits = codes.size.bit_length()
    if count << bits >= LIMIT:
        return codes.argsort(kind="stable")
    packed: Array = codes << bits | np.arange(codes.size)
    packed.sort()
    return packed & (1 << bits) - 1


def _sorted(values: Array) -> Array:
    """Long tables of bounds tend to be in order, or mirrored."""
    if values.size > SMALL and (values[1:] >= values[:-1]).all():
        return values
    return values[::-1].copy() if values.size > SMALL and (values[1:] <= values[:-1]).all() else np.sort(values)


class Groups:
    """The points of some axes, at least one, in groups of equal keys.

    A group is in order of rank, or else of position. One more group is empty, and stands for keys that no point has.
    """

    def __init__(self, keys: Sequence[Any], rank: Any, extents: Extents, ndim: int) -> None:
        self.shape = tuple(extents.values())
        room(self.shape, INT64)
        size = math.prod(self.shape)
        most, codes = 2 * size + 256, np.zeros((), INT64)
        self.count = 1
        self._steps: list[tuple[_Finder, int, _Finder | None]] = []
        for key in keys:
            numbers, width, find = _numbered(comparable(key), most)
            codes, self.count, again = codes * width + numbers if self._steps else numbers, self.count * width, None
            if self.count > most:
                codes, self.count, again = _numbered(codes, most)
            self._steps.append((find, width, again))
        self._codes = _flat(codes, extents, ndim) if keys else np.zeros(size, INT64)
        self._rank = None if rank is None else _flat(rank, extents, ndim)
        self.sizes = np.bincount(self._codes, minlength=self.count + 1) if keys else np.array([size, 0])
        self.starts = np.add.accumulate(self.sizes) - self.sizes

    def find(self, wanted: Sequence[Any]) -> Any:
        """The group of each of the wanted keys."""
        group: Any = None if wanted else 0
        is_there: Any = True
        for value, (find, width, again) in zip(wanted, self._steps, strict=True):
            number, is_known = find(value if type(value) is int else comparable(value))
            group, is_there = number if group is None else group * width + number, is_there & is_known
            if again:
                group, is_known = again(np.asarray(group))
                is_there = is_there & is_known
        return select(is_there, group, self.count)

    @cached_property
    def order(self) -> Array:
        if self._rank is None:
            return _stable_order(self._codes, self.count)
        by_rank = self._rank.argsort()
        return by_rank[_stable_order(self._codes[by_rank], self.count)] if self.count > 1 else by_rank

    @cached_property
    def _ranks(self) -> Array:
        """In sorted order."""
        if self._rank is None:
            return self.order % self.shape[-1] if len(self.shape) > 1 else self.order
        if self.count == 1:
            return _sorted(self._rank)
        if self.count * 256 > self._rank.size:
            return self._rank[self.order]
        ranks = self._rank[_stable_order(self._codes, self.count)]
        for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True):
            ranks[start : start + size].sort()
        return ranks

    def codes(self, extents: Extents, ndim: int) -> Array:
        """Each point's group, on the grid."""
        return _on_grid(self._codes, extents, ndim)

    def places(self, extents: Extents, ndim: int) -> Array:
        """How many of its group come before each point, on the grid."""
        places = np.empty_like(self.order)
        places[self.order] = self._places_in_order()
        return _on_grid(places, extents, ndim)

    def _places_in_order(self) -> Array:
        places: Array = np.arange(self._codes.size)
        places -= self.starts.repeat(self.sizes)
        return places

    def size_of(self, group: Any) -> Any:
        return self.sizes[group]

    def members(self, group: Any) -> tuple[int, Array]:
        start, size = self.starts.item(group), self.sizes.item(group)
        return size, self.order[start : start + size]

    def selected(self, group: Any, number: Any, shift: int, most: int, ndim: int) -> Any:
        """See `Selection`. The number is a coordinate."""
        is_plain = not shift and self.shape[-1] <= most
        low, high = ends_of(number) if type(number) is tuple and not number[2] else (-1, -1)
        if is_plain and type(group) is int and 0 <= low and high < self.sizes.item(group):
            return read(self._ranks, [(self.starts.item(group) + number[0], *number[1:])], ndim)
        number = coordinates(number, self._codes.size, ndim)
        found = self._ranks.take(self.starts[group] + number, mode="clip")
        found = select(number < self.sizes[group], found if is_plain else clipped(found + shift, 0, most), most)
        return found if 0 <= low else select(number < 0, 0, found)

    def below(self, group: Any, bound: Array, is_strict: bool) -> Any:
        """How many points of each group have a rank below the bound."""
        if self.count == 1:
            found = self._ranks.searchsorted(bound, "left" if is_strict else "right")
            return select((group == 0) & (bound.dtype.kind != "f" or bound == bound), found, 0)
        shape = np.broadcast_shapes(np.shape(group), bound.shape)
        room(shape, INT64)
        if self.count * bound.size <= 2 * math.prod(shape) and bound.dtype.kind != "f":
            return self._tallied(group, bound, is_strict)
        less, ranks = np.less if is_strict else np.less_equal, self._ranks
        before = self.starts[group] - 1
        last, found = before + self.sizes[group], np.array(np.broadcast_to(before, shape))
        for power in reversed(range(int(self.sizes.max()).bit_length())):
            probe = found + (1 << power)
            found += (less(ranks.take(probe, mode="clip"), bound) & (probe <= last)) * (1 << power)
        return found - before

    def _tallied(self, group: Any, bound: Array, is_strict: bool) -> Any:
        """Where most groups meet most bounds: one table of running counts."""
        bounds, which = np.unique(bound, return_inverse=True)
        width = len(bounds) + 1
        if self._rank is None:
            ends = clipped(bounds, 0, self.shape[-1]).astype(INT64)
            buckets = np.repeat(np.arange(width), np.diff(ends, prepend=0, append=self.shape[-1]))
        else:
            buckets = np.searchsorted(bounds, self._rank.reshape(self.shape), "right" if is_strict else "left")
        cells = self._codes.reshape(self.shape) * width + buckets
        table = np.bincount(cells.ravel(), minlength=(self.count + 1) * width).reshape(-1, width)
        return table.cumsum(1, out=table).take(group * width + which.reshape(bound.shape))

    def scanned(self, monoid: Monoid, value: Any, extents: Extents, position: int, ndim: int) -> Array:
        """Along one position, the running fold within each group, after one neutral entry. See `ends`."""
        entries = _in_line(value, extents, ndim)
        others = entries.shape[len(extents) :]
        table = np.empty((self._codes.size + 1, *others), accumulator(monoid, np.asarray(value), self._codes.size))
        table[0], running = neutral(monoid, entries), table[1:]
        running[...] = entries.reshape(running.shape)[self.order]
        if self.count < math.isqrt(self._codes.size):
            for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True):
                monoid[0].accumulate(running[start : start + size], 0, table.dtype, running[start : start + size])
        else:
            places = self._places_in_order()
            for power in range(int(self.sizes.max() - 1).bit_length()):
                later = np.flatnonzero(places >> power)
                running[later] = monoid[0](running[later - (1 << power)], running[later])
        sizes = iter(others)
        shape = [1 if k in extents else next(sizes) for k in range(ndim)]
        return np.asarray(table.reshape(-1, *shape).swapaxes(0, position + 1)[0])

    def ends(self, group: Any, counts: Any) -> Any:
        """Where `scanned` has the fold of each group's first points."""
        return np.where(counts > 0, self.starts[group] + counts, 0)


def _in_line(value: Any, extents: Extents, ndim: int) -> Array:
    """With the axes of the points first, in their order."""
    return spread(value, extents, ndim).transpose(*extents, *[k for k in range(ndim) if k not in extents])


def _flat(value: Array, extents: Extents, ndim: int) -> Array:
    """One entry for each point."""
    is_line = len(extents) == 1 and value.size in extents.values()
    return (value if is_line else _in_line(value, extents, ndim)).ravel()


def _on_grid(values: Array, extents: Extents, ndim: int) -> Array:
    if len(extents) == 1:
        return along(values, min(extents), ndim)
    padded = values.reshape(*extents.values(), *[1] * (ndim - len(extents)))
    return np.moveaxis(padded, range(len(extents)), list(extents))
