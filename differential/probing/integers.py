"""What an integer tensor means: lengths, indices or plain numbers, and up to which size."""

import bisect
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from opsem.differential.dtypes import Array, limits
from opsem.differential.probing.axes import Axes
from opsem.differential.probing.probes import (
    RAGGED,
    Axis,
    Formula,
    Point,
    Run,
    Structure,
    constant,
    lengths_in,
)

_NAMES_NATURALS = re.compile(r"pos|len|count|num|size|step|time|id[sx]|ind|tok|offs|mask|shift|^[nt]$")
"""No caller makes these negative, whatever the reference would give."""
NAMES_TOTALS = re.compile(r"cu_|cum|indptr")
_NAMES_A_BOUND = re.compile(r"len(s|gths?)?$|(^|_)(starts?|ends?|k[se])$")
"""A slice takes negative ones, but nobody means them."""
_NAMES_A_PERMUTATION = re.compile(r"perm|order|sort|shuffle")
_NAMES_EXPERTS = re.compile(r"expert|top_?k|rout|select")
_NAMES_SEGMENTS = re.compile(r"sort|seg|seq|batch|group|row")
_ACCUMULATES = re.compile(r"(scatter|index)_(add|reduce)")
_CHANCE = 0.01
"""Indices that would be sorted so rarely in a random order are meant to be."""
_EVEN_CHANCE = 0.5
"""Random rows from a large table are more often distinct than not, which then shows nothing."""
_FAR = 1 << 20
"""A value that is taken up to here has no limit. It is past any vocabulary."""
_MODEST = 1 << 15
"""The greatest integer that is made a float, such as a position. It is past int16, and float16 rounds it or its
neighbours, but does not overflow."""
_SENTINELS = (-1, -100)
"""The usual ones: of serving kernels, and of PyTorch's losses."""
_TELLING = 4
"""An order among fewer elements may be chance."""


class Meaning:
    """Of one tensor, by what the reference makes of each value in all its elements."""

    def __init__(self, axes: Axes, name: str) -> None:
        self.axes, self.prober, self.name = axes, axes.prober, name
        self.example, self.base = self.prober.tensors[name], axes.prober.base
        self.known = self.prober.values[name]
        self.sizes_results = self.is_refused = False
        self._at = cache(self._filled)

    def _filled(self, value: int, sizes: tuple[tuple[Axis, int], ...]) -> Run:
        point = dict(sizes)
        return self.prober.changed(point, {self.name: np.full(self.prober.shape(self.name, point), value)})

    def at(self, value: int, point: Point | None = None) -> Run:
        return self._at(value, tuple((point or self.base).items()))

    def limit(self, point: Point, guess: int | None = None) -> int | None:
        """The greatest value that the reference takes, that has room in its results, or that makes a difference."""

        def at(value: int) -> Run:
            return self.at(value, point)

        low, far = int(self.known.max()), min(_FAR, limits(self.example.dtype).max)
        low, first = (low, at(low)) if at(low) else (0, at(0))
        while first and low < far:
            high = min(4 * low + 5, far)
            if not at(high):
                self.is_refused = True
                if guess is not None and at(guess) and not at(guess + 1):
                    return guess
                return low + bisect.bisect(range(low + 1, high), False, key=lambda value: not at(value))
            if low and at(high).shapes != first.shapes == at(0).shapes:  # `bincount` makes room for any index
                return bisect.bisect(range(high), False, key=lambda value: at(value).shapes != first.shapes) - 1
            if at(high).is_like(at(low)):
                return self._saturation(point, low, guess)
            if at(high).work.total() > 64 * first.work.total():
                self.sizes_results = True
                break
            low = high
        return None

    def _saturation(self, point: Point, beyond: int, guess: int | None) -> int:
        """The greatest value that makes a difference, given one from which on none does."""

        def is_same(value: int) -> bool:
            return self.at(value, point).is_like(self.at(beyond, point))

        if guess and is_same(guess) and is_same(guess + 1) and not is_same(guess - 1):
            return guess
        least = bisect.bisect(range(beyond), False, key=is_same)
        # As where -1 selects nothing, what is past the end may only be another way to say that.
        return least - (least > 0 and is_same(-1))

    def exact_bound(self) -> Formula | None:
        """The limit as a formula in the sizes. Equal axes that each set it are tied."""
        axes, limit = self.axes, self.limit(self.base)
        if not limit:
            return None
        measured, involved = [(self.base, limit)], []
        for group in dict.fromkeys(tuple(each for each in axes.twins(c) if each in axes.classes) for c in axes.classes):
            group = tuple(axis for axis in group if axes.longer(axis))
            point = axes.longer(*group)
            if point is None or (moved := self.limit(point, limit)) in (limit, None):
                continue
            measured.append((point, moved))
            for axis in group:
                others = axes.longer(*[each for each in group if each != axis]) or self.base
                involved += [axis] * (self.limit(others, limit) != moved)
        for formula in _bounds(involved, self.base, limit):
            if all(formula.at(point) == value for point, value in measured) and not self._is_clamp(formula):
                for axis in formula.axes:
                    axes.tie(
                        [axis, *[each for each in axes.twins(axis) if each in involved and each not in formula.axes]]
                    )
                return formula
        for seen, meant in [*_last_blocks(involved, self.base, limit), *_windows(involved)] * (not self.is_refused):
            if all(seen.at(point) == value for point, value in measured):
                return meant
        if involved or not (self.is_refused or self._selects_up_to(limit)):
            return None
        # Where two sizes set the same limit, as a padded axis and a table of its blocks do, neither moves it alone.
        roomy = axes.longer(*[axis for axis in axes.spare if axes.longer(axis)])
        return constant(limit) if roomy is None or self.limit(roomy, limit) == limit else None

    def _is_clamp(self, most: Formula) -> bool:
        """Whether it is only a Python integer at which the reference cuts lengths short, so that it expects longer."""
        members = [each for axis in most.axes for each in self.axes.members(axis)]
        if self.is_refused or not _is_length(most) or any(each.name in self.prober.tensors for each in members):
            return False
        return self.at(0, self.axes.longer(*most.axes)).shapes == self.at(0).shapes

    def _selects_up_to(self, limit: int) -> bool:
        """As in a loop over a constant count of experts: a value on either side of them selects none."""
        none = self.at(limit + 1)
        return self.example.max() <= limit and self.at(-1).is_like(none) and not self.at(0).is_like(none)

    def likely_bound(self, tables: Mapping[str, Structure]) -> Formula | None:
        """For lengths that also count in other ways, as a mean's divisor does: the room that the example leaves."""
        axes, given, found = self.axes, self.prober.given, []
        pages = {
            name: axes.members(table.most.axes[0]) for name, table in tables.items() if table.most and table.most.axes
        }
        for name, members in pages.items():
            caches = {axis.name for axis in members}
            inner = [axis for axis in axes.classes if all(each.name in caches for each in axes.members(axis))]
            if (own := [axis for axis in inner if axis in axes.mixing]) and Axis(name, 1) in axes.spare:
                page = max(own, key=lambda axis: (not all(map(axes.is_last, axes.members(axis))), given[axis]))
                axes.tie(axis for axis in own if axis in axes.twins(page))
                found.append(Formula(lambda a, b: a * b, (Axis(name, 1), page)))
        spare = axes.spare.difference(axes.ignored, *pages.values())
        padded = [axis for axis in axes.classes if axis in spare and axis.position and axis.name != self.name]
        found += [Formula(lambda a: a, (axis,)) for axis in sorted(padded, key=given.__getitem__)]
        return next((each for each in found if each.at(given) >= self.example.max()), None)

    def bounded(self, most: Formula, written: Collection[str], widens: bool) -> Structure:
        prober, values = self.prober, self.example[self.example >= 0]
        most = most if self.is_refused else _reaching(most, int(self.example.max()), prober.given)
        if _is_length(most):
            return self._lengths(most)
        found = Structure("indices", most, sentinel=self._sentinel(most.at(self.base), widens))
        if self.example.min() < 0 and found.sentinel is None:
            is_padding = prober.changed(self.base, {self.name: self.known.clip(0)}).is_like(prober.run(self.base))
            found.least = None if is_padding else Formula(lambda *sizes: -1 - most.function(*sizes), most.axes)
        counts = np.unique(values, return_counts=True)[1]
        repeats = len(counts) < len(values)
        is_written = any(each.name in written for axis in most.axes for each in self.axes.members(axis))
        is_permutation = len(values) == most.at(prober.given) + 1 and _NAMES_A_PERMUTATION.search(self.name)
        if not repeats and self.example.ndim and (is_permutation or self._needs_distinct(most, is_written)):
            found.distinct = "all"
        elif self.example.ndim == 2 and self.example.shape[1] > 1:
            found.distinct = "rows" if self._has_distinct_rows(most, repeats) else ""
        elif repeats and self.example.shape == values.shape and len(values) >= _TELLING:
            log_chance = sum(math.lgamma(n + 1) for n in counts) - math.lgamma(len(values) + 1)
            is_meant = log_chance < math.log(_CHANCE) or _NAMES_SEGMENTS.search(self.name)
            found.is_sorted = bool(is_meant and (np.diff(values) >= 0).all() and values[0] < values[-1])
        return found

    def _has_distinct_rows(self, most: Formula, repeats: bool) -> bool:
        """As `topk` gives them. In a few short rows that is likely to be chance, so there has to be another sign."""
        axes, rows = self.axes, np.sort(self.example)
        if ((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0)).any():
            return False
        tables = {each.name for axis in most.axes for each in axes.members(axis)}
        is_shared = tables.isdisjoint(each.name for each in axes.members(Axis(self.name, 0)))
        count, width = rows.shape
        log_chance = count * sum(math.log1p(-k / max(most.at(self.prober.given) + 1, width)) for k in range(width))
        if _NAMES_EXPERTS.search(self.name) or (repeats and is_shared and log_chance < math.log(_EVEN_CHANCE)):
            return True
        return self._order_matters(self.known * 0, 1) and not self._order_matters(self._distinct(most), 1)

    def _lengths(self, most: Formula) -> Structure:
        prober, has_nan = self.prober, self.prober.run(self.base).has_nan
        for name, structure in prober.structures.items():
            if structure.kind not in RAGGED or name == self.name:
                continue
            packed = lengths_in(prober.tensors[name], structure.kind, prober.given[Axis(name)])
            if self.example.shape == packed.shape and (self.example >= packed).all():
                return Structure("lengths", most, constant(0), follows=name, is_longer=True)

        def is_valid(value: int) -> bool:
            run = prober.accepted(prober.arguments(self.base, {self.name: np.full(self.known.shape, value)}))
            return bool(run) and (has_nan or not run.has_nan)

        least = bisect.bisect(range(int(self.known.min())), False, key=is_valid)
        equal = [axis for axis in self.axes.classes if self.base[axis] == least > 1 and axis not in most.axes]
        return Structure("lengths", most, Formula(lambda a: a, (equal[-1],)) if equal else constant(least))

    def _sentinel(self, limit: int, widens: bool) -> int | None:
        """A negative value that does not count from the end."""

        def wraps(value: int) -> bool:
            return limit + 1 + value >= 0 and self.at(value).is_like(self.at(limit + 1 + value))

        own = [*np.unique(self.example[self.example < 0]).tolist()]
        given = [value for value in self.prober.example.values() if type(value) is int and value < 0]
        usual = () if _NAMES_A_BOUND.search(self.name) else _SENTINELS[not widens :]
        if len(own) == 1 and self._is_padding(own[0], limit):
            return int(own[0])
        for value in [*own, *given, *usual] if self.example.dtype.kind == "i" else ():
            run, beyond = self.at(value), self.at(value - 1)
            is_none = not beyond or wraps(value - 1) or (run.is_like(beyond) and not run.has_nan)
            filled = self.prober.arguments(self.base, {self.name: np.full(self.known.shape, value)})
            if run and not wraps(value) and is_none and self.prober.refusal(filled) is None:
                return int(value)
        return None

    def _is_padding(self, value: int, limit: int) -> bool:
        """Among the example's other indices. With nothing but padding, an attention has no key and gives NaN."""
        prober, usual = self.prober, self.prober.run(self.base)
        before, wrapped = (
            prober.changed(self.base, {self.name: np.where(self.known == value, other, self.known)})
            for other in (value - 1, limit + 1 + value)
        )
        return before.is_like(usual) and not wrapped.is_like(usual) and not usual.has_nan

    def _order_matters(self, indices: Array, position: int = 0) -> bool:
        prober, peers = self.prober, self.axes.members(Axis(self.name, position))
        arguments = prober.arguments(self.base, {self.name: indices})
        flipped = {name: np.flip(arguments[name], k) for name, k in peers if k is not None}
        a, b = (prober.attempt(each).mapped(lambda x: np.sort(x, None)) for each in (arguments, arguments | flipped))
        return not a.is_like(b)

    def _distinct(self, most: Formula) -> Array:
        return np.asarray(np.arange(self.known.size).reshape(self.known.shape) % (most.at(self.base) + 1))

    def _needs_distinct(self, most: Formula, is_written: bool) -> bool:
        """Whether the results depend on the order of equal indices, as when the last write wins."""
        distinct = self._distinct(most)
        if is_written and self.known.ndim > 1:  # a table of pages, whose collisions a probe may miss
            return not any(map(_ACCUMULATES.search, self.prober.run(self.base).work))
        if is_written:
            return self._order_matters(distinct * 0)
        return self._order_matters(np.broadcast_to(distinct[:1], distinct.shape)) and not self._order_matters(distinct)

    def plain(self) -> Structure | None:
        """Numbers that select nothing. None if the reference needs a structure that has no name here."""
        low, high, info = int(self.example.min()), int(self.example.max()), limits(self.example.dtype)
        run = self.prober.run(self.base)
        if not (self.at(int(self.known.max())) or self.at(0)):
            return None
        is_rising = self.example.ndim == 1 and low == 0 < high and (np.diff(self.example) >= 0).all()
        if is_rising and NAMES_TOTALS.search(self.name):
            return None  # offsets with no axis to lie on, which other numbers would not stand for
        fills_its_bits = high & (high + 1) == 0 and low in (0, -high - 1, -high) and 0 < high < 256
        is_field = fills_its_bits and (low, high) != (0, info.max) and self.example.size >= _TELLING * (high + 1) // 2
        # The least integer divided by -1 ends the process.
        lowest = info.min + (self.example.itemsize > 2 and any(name.startswith("div") for name in run.work))
        if is_field:  # flags, or fields to be packed
            least, most = low, high
        elif self.sizes_results:
            least, most = (0 if self.at(0) else low), max(2 * high, 8)
        elif self.is_refused:
            least, most = low, high
        elif any(x.dtype.kind == "f" for x in run.results or ()):
            most = max(_MODEST, -low, high)
            most = info.max if most > info.max // 2 else most  # packed fields may have any bits
            least = max(-most - 1, lowest) if self._is_signed() else 0
        elif self._is_signed():
            return Structure("integers", least=constant(lowest) if lowest > info.min else None)
        else:
            return Structure("integers", least=constant(0))
        return Structure("integers", constant(most), constant(least))

    def _is_signed(self) -> bool:
        if self.example.min() < 0:
            return True
        if self.example.dtype.kind == "u" or _NAMES_NATURALS.search(self.name):
            return False
        negative = self.prober.accepted(self.prober.arguments(self.base, {self.name: -1 - self.known}))
        return bool(negative) and (self.prober.run(self.base).has_nan or not negative.has_nan)


def _is_length(most: Formula) -> bool:
    """Lengths reach their size, and indices stop short of it."""
    return bool(most.axes) and most.function(*[0] * len(most.axes)) == 0


def _reaching(most: Formula, greatest: int, given: Point) -> Formula:
    """Greater values make no difference to the reference. If its example has some, a kernel has to cope with them."""
    if greatest <= most.at(given) or not most.axes:
        return most
    short = int(not _is_length(most))
    size = most.at(given) + short
    times = 1 if greatest == size else 1 + math.ceil(greatest / max(size, 1))
    return Formula(lambda *sizes: times * (most.function(*sizes) + short), most.axes)


def _factors(axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """Each size alone, and each pair."""
    return [*itertools.combinations(axes, 1), *itertools.combinations(axes, 2)]


def _bounds(axes: Sequence[Axis], base: Point, limit: int) -> Iterator[Formula]:
    """A size or a product of two, times a constant, less another size, and less 1 for an index."""
    for less, own, short in itertools.product([(), *itertools.combinations(axes, 1)], _factors(axes), (0, 1)):
        scale = (limit + short + sum(base[axis] for axis in less)) // max(1, math.prod(base[axis] for axis in own))

        def bound(*sizes: Any, n: int = len(own), scale: int = scale, short: int = short) -> Any:
            return math.prod(sizes[:n], start=scale) - sum(sizes[n:]) - short

        yield Formula(bound, (*own, *less))


def _last_blocks(axes: Sequence[Axis], base: Point, limit: int) -> Iterator[tuple[Formula, Formula]]:
    """The first and last length that end in the last block. A reference that counts blocks makes no difference."""
    for count, size in itertools.permutations(axes, 2):
        yield Formula(lambda n, k: (n - 1) * k + 1, (count, size)), Formula(lambda n, k: n * k, (count, size))
    for count in axes:
        k = (limit - 1) // max(base[count] - 1, 1)
        if k > 1:
            yield Formula(lambda n, k=k: (n - 1) * k + 1, (count,)), Formula(lambda n, k=k: n * k, (count,))


def _windows(axes: Sequence[Axis]) -> Iterator[tuple[Formula, Formula]]:
    """The length at which a sliding window has left the room that there is, and that room."""
    sizes = [axis for axis in axes if axis.position is not None]
    integers = [axis for axis in axes if axis.position is None]
    for own, window, more in itertools.product(_factors(sizes), integers, (-1, 0, 1)):
        room = Formula(lambda *each: math.prod(each), own)
        yield Formula(lambda w, *each, more=more: math.prod(each) + w + more, (window, *own)), room
