"""Points sorted by their keys, once, to answer any number of counts and look-ups."""

from functools import cached_property
from typing import Any

import numpy as np

from opsem.reference.dtypes import INT64, Array
from opsem.reference.runtime.numbers import clipped, integers, without_overflow
from opsem.reference.runtime.reductions import Monoid
from opsem.reference.runtime.tensors import Extents, room, spread


def _comparable(value: Any, is_mirrored: bool = False) -> Array:
    """Integers of any dtype as exact ones. A mirrored value is negated."""
    array = np.asarray(value)
    if array.dtype.kind in "iu" or type(value) is int:
        array = without_overflow([integers(value)], max)[0]
    return np.asarray(-array, array.dtype) if is_mirrored else array


def _found(distinct: Array, wanted: Any) -> tuple[Any, Any]:
    """The place of each wanted value among sorted ones, and whether it is there."""
    place = np.minimum(distinct.searchsorted(wanted), len(distinct) - 1)
    return place, distinct[place] == wanted


class Groups:
    """The points of a tensor, at least one, in groups of equal keys. Each group is in order of rank.

    One more group is empty, and stands for keys that no point has.
    """

    def __init__(self, rank: Array, *keys: Array, is_mirrored: bool = False) -> None:
        room(rank.shape, INT64)
        self._rank, self._is_mirrored = _comparable(rank, is_mirrored).ravel(), is_mirrored
        self._numberings: list[tuple[Array, Array]] = []
        """For each key its distinct values, and the distinct pairs of such a value and a group by the keys before."""
        self.count, codes = 1, np.zeros(rank.size, INT64)
        for key in keys:
            values, numbers = np.unique(_comparable(key).ravel(), return_inverse=True)
            if self.count == 1:
                pairs, codes = np.arange(len(values)), numbers
            else:
                pairs, codes = np.unique(codes * len(values) + numbers, return_inverse=True)
            self._numberings.append((values, pairs))
            self.count = len(pairs)
        self.codes = codes.reshape(rank.shape)
        """The group of each point."""
        self.sizes = np.bincount(codes, minlength=self.count + 1)
        self._starts = self.sizes.cumsum() - self.sizes

    def find(self, wanted: list[Any]) -> Any:
        """The group of each of the wanted keys."""
        group, is_there = 0, True
        for key, (values, pairs) in zip(wanted, self._numberings, strict=True):
            number, is_value = _found(values, _comparable(key))
            group, is_pair = _found(pairs, group * len(values) + number)
            is_there = is_there & is_value & is_pair
        return np.where(is_there, group, self.count)

    @cached_property
    def _order(self) -> Array:
        return np.lexsort((self._rank, self.codes.ravel()))

    @cached_property
    def _ladder(self) -> tuple[Array, Array]:
        """The distinct ranks; and in order, each point's group and rank as the two digits of one number."""
        ranks, numbers = np.unique(self._rank, return_inverse=True)
        return ranks, np.sort(self.codes.ravel() * len(ranks) + numbers)

    def below(self, group: Any, bound: Any, is_strict: bool) -> Any:
        """How many points of each group have a rank below the bound. Nothing is below a NaN."""
        (ranks, ladder), bound = self._ladder, _comparable(bound, self._is_mirrored)
        number = np.where(bound == bound, ranks.searchsorted(bound, "left" if is_strict else "right"), 0)
        return ladder.searchsorted(group * len(ranks) + number) - self._starts[group]

    def members(self, group: Any) -> Array:
        """The row-major positions of one group's points."""
        start = self._starts[group].item()
        return self._order[start : start + self.sizes[group].item()]

    def rank_at(self, group: Any, number: Any) -> Any:
        """The rank of each group's point with this number, if it has so many."""
        return self._rank[self._order.take(self._starts[group] + clipped(number, 0, self._rank.size), mode="clip")]

    def scanned(self, monoid: Monoid, value: Any, extents: Extents) -> Array:
        """The running reduction within each group, after one neutral element. See `ends`.

        The points lie along `extents`, and the table along the last of these.
        """
        array, dims = spread(monoid.held(value), extents), list(extents)
        others = [1 if dim in extents else size for dim, size in enumerate(array.shape, -array.ndim)]
        lined_up = np.moveaxis(array, dims, range(len(dims))).reshape(-1, *others)
        table = np.empty((len(lined_up) + 1, *others), monoid.accumulator(array, len(lined_up)))
        table[0], table[1:] = monoid.neutral(array), lined_up[self._order]
        # A scan by doubling. Differences of one long running sum would carry an infinity from group to group.
        places = np.arange(len(lined_up)) - self._starts.repeat(self.sizes)
        for power in range(int(places.max()).bit_length()):
            later = 1 + np.flatnonzero(places >> power)
            table[later] = monoid.ufunc(table[later - (1 << power)], table[later])
        return np.asarray(table.swapaxes(0, dims[-1])[0])

    def ends(self, group: Any, counts: Any) -> Any:
        """Where `scanned` has the reduction of each group's first points."""
        return np.where(counts > 0, self._starts[group] + counts, 0)
