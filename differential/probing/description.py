"""A reference's domain as plain data, and that data as requirements in the language."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import opsem.differential.structures as named
from opsem.differential.probing.probes import RAGGED, Axis, Formula, Point, Structure
from opsem.differential.probing.recurrences import Range
from opsem.spec import Expr, for_all, max_over, require, sum_over, where


@dataclass
class Description:
    ranks: Mapping[str, int]
    """Those of the example's tensors."""
    example: Point
    leader: Mapping[Axis, Axis]
    """For each size, the first of those that are equal to it. The limits are filed under that one."""
    least: dict[Axis, int]
    most: dict[Axis, int]
    relations: list[Formula]
    structures: Mapping[str, Structure]
    has_empty: bool = True
    """Whether a sequence among packed ones may be empty."""
    broadcasts: Mapping[Axis, Axis] = field(default_factory=dict)
    """For an axis of 1, the axis that it may also be as long as."""
    batch: Axis | None = None
    batch_ranks: Sequence[int] = (1,)
    """How many axes may stand for the first one of each tensor that has the batch."""
    ranges: Mapping[str, Range] = field(default_factory=dict)
    """For the floats that the reference takes only within these, or beyond which it explodes."""
    ascending: Sequence[str] = ()
    """The floats that it searches."""
    kept: Sequence[str] = ()
    """The integer tensors that keep the example's values, as their meaning was not found."""

    @property
    def batched(self) -> list[str]:
        return [axis.name for axis, lead in self.leader.items() if lead == self.batch]

    def equal_axes(self) -> list[list[Axis]]:
        """Those that are equal in the example, where some of them need not be."""
        groups = [
            [axis for axis, size in self.example.items() if size == n] for n in dict.fromkeys(self.example.values())
        ]
        return [axes for axes in groups if len({self.leader[axis] for axis in axes}) > 1 and self.example[axes[0]] > 1]

    def batch_shape(self, arguments: Mapping[str, Expr]) -> Expr:
        x, inner = arguments[self.batched[0]], self.ranks[self.batched[0]] - 1
        return x.shape[:-inner] if inner else x.shape

    def size(self, axis: Axis, arguments: Mapping[str, Expr]) -> Expr | None:
        name, position = axis
        if position is None:
            return None if name in self.ranks else arguments[name]
        size = arguments[name].shape[position - self.ranks[name]]
        return size - 1 if self._kind(name) == "offsets" else size

    def _kind(self, name: str) -> str:
        return self.structures[name].kind if name in self.structures else ""

    def state(self, arguments: Mapping[str, Expr], varies_ranks: bool = True) -> dict[Axis, Expr]:
        """Require it of a definition's arguments. Gives each size, but that of a batch whose rank varies."""
        batched = self.batched if varies_ranks else []
        for name, rank in self.ranks.items():
            x = arguments[name]
            if name in batched:
                first, inner = arguments[batched[0]], rank - 1
                require((x.rank >= inner + min(self.batch_ranks)) & (x.rank <= inner + max(self.batch_ranks)), "a rank")
                require(x.rank == first.rank + rank - self.ranks[batched[0]], "the ranks agree")
                require((x.shape[:-inner] if inner else x.shape) == self.batch_shape(arguments), "the sizes agree")
            else:
                require(x.rank == rank, "the rank is the example's")
        if batched and self.batch and self.least[self.batch]:
            require(self.batch_shape(arguments) >= 1, "the axis is long enough")
        leads: dict[Axis, Expr] = {}
        for axis in sorted(self.leader, key=lambda axis: (self._kind(axis.name) == "offsets", axis.position is None)):
            lead = self.leader[axis]
            if (batched and lead == self.batch) or (size := self.size(axis, arguments)) is None:
                continue
            if lead in leads:
                require(size == leads[lead], "the sizes agree")
            leads.setdefault(lead, size)
        sizes = {axis: leads[lead] for axis, lead in self.leader.items() if lead in leads}
        sizes |= {Axis(name): each.total.at(sizes) for name, each in self.structures.items() if each.total}
        for axis, size in leads.items():
            if axis in self.broadcasts:
                require((size == 1) | (size == sizes[self.broadcasts[axis]]), "it broadcasts")
            elif self.least[axis] == self.most.get(axis):
                require(size == self.least[axis], "the size is fixed")
            else:
                require(size >= self.least[axis], "the axis is long enough")
                if axis in self.most:
                    require(size <= self.most[axis], "the axis is short enough")
        for relation in self.relations:
            if relation.at(self.example):
                require(relation.at(sizes), "the sizes fit")
            else:
                self._state_longest(relation, arguments, sizes)
        self._state_values(arguments, sizes)
        return sizes

    def _state_longest(self, relation: Formula, arguments: Mapping[str, Expr], sizes: Mapping[Axis, Expr]) -> None:
        """The example's sequences each fit a table that their total does not. Only a total is built directly."""
        (name,) = [name for name in self.structures if self._kind(name) in RAGGED]
        totals = [axis for axis, lead in self.leader.items() if lead == self.leader[Axis(name)]]

        def fits(k: Expr) -> Any:
            return relation.at({**sizes, **dict.fromkeys(totals, self._length(name, k, arguments, sizes))})

        is_example = reduce(operator.and_, [sizes[axis] == self.example[axis] for axis in relation.axes])
        require(relation.at(sizes) | is_example, "the sizes fit")
        named.stated(arguments[name], for_all(sizes[Axis(name, 0)], fits))

    def _state_values(self, arguments: Mapping[str, Expr], sizes: Mapping[Axis, Expr]) -> None:
        for name, (low, high) in self.ranges.items():
            if low is not None:
                require(arguments[name] >= low, f"the reference takes no other {name}")
            if high is not None:
                require(arguments[name] <= high, f"the reference takes no other {name}")
        for name in self.ascending:
            named.stated(arguments[name], _is_sorted(arguments[name]))
        for name, structure in self.structures.items():
            if structure.follows:
                self._state_following(name, arguments, sizes)
            if structure.kind != "longest" and (structure.is_longer or not structure.follows):
                self._state_structure(name, arguments[name], sizes)

    def _state_structure(self, name: str, x: Expr, sizes: Mapping[Axis, Expr]) -> None:
        structure, kind = self.structures[name], self._kind(name)
        least, most = (each and each.at(sizes) for each in (structure.least, structure.most))
        if kind == "counts":
            named.counts(x, sizes[Axis(name)], self.has_empty)
        elif kind in RAGGED:
            named.offsets(x, sizes[Axis(name)], self.has_empty, first=kind != "ends", last=kind != "starts")
        elif most is None:
            named.stated(x, x.rank >= 0 if least is None else x >= least)
        elif least is not None:
            named.integers(x, least, most)
        else:
            claim = {"all": named.slots, "rows": named.expert_ids}.get(structure.distinct, named.indices)
            claim(x, most + 1, None if structure.is_sorted else structure.sentinel)
            if structure.distinct == "all" and structure.sentinel is None and name not in self.batched:
                named.stated(x, math.prod(x.shape[k] for k in range(self.ranks[name])) <= most + 1)
            if structure.distinct == "rows" and structure.sentinel is None:
                named.stated(x, x.shape[1] <= most + 1)
        if structure.is_sorted:
            named.stated(x, _is_sorted(x))

    def _start(self, name: str, x: Expr, k: Any, total: Expr) -> Expr:
        """Where sequence `k` starts, or for one past the last, the total."""
        kind = self._kind(name)
        if kind == "counts":
            return sum_over(k, lambda j: x[[j]])
        if kind == "ends":
            return where(k == 0, 0, x[[k - 1]])
        return x[[k]] if kind == "offsets" else where(k < x.shape[0], x[[k]], total)

    def _length(self, name: str, k: Expr, arguments: Mapping[str, Expr], sizes: Mapping[Axis, Expr]) -> Expr:
        x = arguments[name]
        if self._kind(name) in ("counts", "lengths", "indices", "integers"):
            return x[[k]]
        return self._start(name, x, k + 1, sizes[Axis(name)]) - self._start(name, x, k, sizes[Axis(name)])

    def _state_following(self, name: str, arguments: Mapping[str, Expr], sizes: Mapping[Axis, Expr]) -> None:
        structure, x = self.structures[name], arguments[name]
        of = str(structure.follows)
        other, count, kind = arguments[of], sizes[Axis(of, 0)], structure.kind

        def start(k: Any) -> Expr:
            return self._start(of, other, k, sizes[Axis(of)])

        def length(k: Expr) -> Expr:
            return self._length(of, k, arguments, sizes)

        if kind == "longest":
            require((count >= 1) & (x == max_over(count, length)), f"{name} is the longest")
        elif kind == "offsets" and structure.is_longer:
            named.stated(
                x, (sizes[Axis(of)] <= sizes[Axis(name)]) & for_all(count, lambda k: length(k) <= x[[k + 1]] - x[[k]])
            )
        elif structure.is_longer and structure.most:
            total, room = sizes[Axis(of)], structure.most.at(sizes)
            given = self.example
            is_example = (total == given[Axis(of)]) & (count == given[Axis(of, 0)]) & (room == structure.most.at(given))
            named.stated(x, ((total <= room) | is_example) & for_all(count, lambda k: length(k) <= x[[k]]))
        else:
            element = length if kind == "counts" else lambda k: start(k + int(kind == "ends"))
            named.stated(x, for_all(x.shape[0], lambda k: x[[k]] == element(k)))


def _is_sorted(x: Expr) -> Expr:
    return for_all(x.shape[0] - 1, lambda k: x[[k]] <= x[[k + 1]])
