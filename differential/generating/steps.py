"""What a schedule is made of, and the steps that every check needs before it may pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from opsem.differential.dtypes import DType, is_float
from opsem.differential.generating.fills import teeth
from opsem.differential.generating.frames import Frame, is_axis
from opsem.differential.generating.solver import Values
from opsem.differential.generating.space import SMALL, Space
from opsem.differential.probing.probes import RAGGED, Axis
from opsem.spec.sorts import REAL
from opsem.spec.terms import Term

ROOMY = (2, 3, 3, 4, 5, 6, 7, 8)
"""Small sizes, but none so small that an axis hides a fault."""
BESIDE = (2, 2, 3)
"""The other axes, while one is long."""

CORE_SIZES = (37, 131, 1031)
"""Each is past a usual block, of 32, 128 or 1,024, and leaves a tail."""
_CORE_COST = 1 << 23
"""Enough for two axes that have to agree to reach the last of those."""
_LONG_SUM = 4096
"""A sum of this many terms is shown to lose none."""
_COMB_COST, _COMB_CASES = 1 << 22, 512
"""The most elements, and the most cases, that go to the terms of one sum."""
_SLIGHT = 2.0**-12
"""A parameter that is added to the mean of so few terms, as eps is, must not drown them."""
_LEAST_BLOCK = 8
"""An axis that cannot be shorter than this is taken to come in blocks."""
_WIDE = 96
"""With every axis about this long, a result has enough elements to show the direction of its errors."""


@dataclass(frozen=True)
class Step:
    frame: Frame
    fills: Sequence[str]
    """Each is one case, and all have the same sizes."""
    focus: Mapping[Term, int] = field(default_factory=dict)
    """The sizes that the step is about."""
    pool: Sequence[int] = SMALL
    """What the other sizes are drawn from."""
    budget: float = 1500
    """The most that a case may cost."""
    lead: int | None = None
    """Which value tensor the fills are about, if that is not left to chance."""
    sizes: Values | None = None
    """All the sizes, if they are chosen already. Its cases then come once, in the plain layout."""
    need: str | None = None
    """What it covers, if no check may pass without that."""
    values: Values | None = None
    """Those of a reference's example, in place of a fill."""


class Core:
    """Ordinary values, at sizes that are chosen with care."""

    def __init__(self, space: Space, frame: Frame, dtype: DType, random: Random) -> None:
        self.space, self.frame, self.dtype, self.random = space, frame, dtype, random
        self.cut_short: dict[Term, int] = {}
        """The axes that could have been far longer but for the cost, with the length that each has got."""
        self._long: dict[str | None, tuple[Term, Values, Sequence[str]]] = {}
        """For each need, the axis that it is about, and the sizes and fills that it got."""

    def nearest(self, focus: Mapping[Term, int], most: float, pool: Sequence[int] = BESIDE) -> Values | None:
        """The sizes that come nearest to these in the domain. The longest are halved until they cost at most `most`."""
        frame, focus, most = self.frame, dict(focus), max(most, 2 * self.frame.least_cost)
        while (sizes := self._solved(focus, pool)) is not None and frame.cost(sizes) > most:
            free = [dim for dim in focus if focus[dim] > 1 and self._gives_way(dim, sizes, focus, pool)]
            if pool is BESIDE:
                pool = (1,)
            elif free:
                longest = max(free, key=sizes.__getitem__)
                focus[longest] = sizes[longest] // 2
            else:
                return None
        return sizes

    def _gives_way(self, dim: Term, sizes: Values, focus: Mapping[Term, int], pool: Sequence[int]) -> bool:
        halved = self._solved({dim: sizes[dim] // 2, **{k: n for k, n in focus.items() if k is not dim}}, pool)
        return halved is not None and halved[dim] < sizes[dim] and sizes[dim] // 2 < focus[dim]

    def _solved(self, focus: Mapping[Term, int], pool: Sequence[int]) -> Values | None:
        """Where a preference cannot be granted, the solver's choice is random, so it gets a few."""
        frame, found = self.frame, []
        for _ in range(6):
            preferences = frame.preferences(self.random, self.dtype, self.space.moves, pool) | dict(focus)
            if (sizes := frame.solver.solve(preferences, self.random, [*focus])) is not None:
                found.append((frame.gives_nothing(sizes), sum(abs(sizes[dim] - n) for dim, n in focus.items()), sizes))
                if found[-1][:2] == (False, 0):
                    break
        return min(found, key=lambda each: each[:2])[2] if found else None

    def sizes(self, fills: Sequence[str], ceiling: float) -> Iterator[Step]:
        """Each axis at each of the core sizes, as far as the domain allows."""
        reached = dict.fromkeys(self.frame.dims, 0)
        for size in CORE_SIZES:
            for dim in self.frame.dims:
                most = min(max(_CORE_COST, 4 * self.frame.least_cost), ceiling) if is_axis(dim) else 8 * size + 6000
                sizes = self.nearest(dict.fromkeys([dim, *self._totals(dim)], size), most)
                if sizes is not None and sizes[dim] > reached[dim] and not self.frame.gives_nothing(sizes):
                    reached[dim] = sizes[dim]
                    need = f"{dim} = {sizes[dim]:,}" if is_axis(dim) else None
                    self._long[need] = dim, sizes, fills
                    yield Step(self.frame, fills, sizes=sizes, need=need)
        for dim, size in reached.items():
            possible = self._solved({dim: CORE_SIZES[-1]}, BESIDE) if size < CORE_SIZES[-1] // 2 else None
            if is_axis(dim) and possible and possible[dim] > 2 * size and not self.frame.gives_nothing(possible):
                self.cut_short[dim] = size

    def again(self, need: str, example: Mapping[str, Any], most: float) -> Iterator[Step]:
        """One of those with the other axes nearer to the example's. Norms over few elements amplify rounding."""
        if need not in self._long:
            return
        dim, first, fills = self._long[need]
        wished = {other: size for other, size in self.preferences_for(example).items() if other is not dim}
        others = {other: min(max(size, ROOMY[-1]), _WIDE) for other, size in wished.items()}
        sizes = self._solved({dim: first[dim], **others}, BESIDE)
        is_fit = sizes is not None and sizes[dim] == first[dim] and self.frame.cost(sizes) <= most
        yield Step(self.frame, fills, sizes=sizes if is_fit else first, need=need)

    def _totals(self, dim: Term) -> list[Term]:
        """If it counts packed sequences: the axes that they lie on. Were those short, nearly all would be empty."""
        if self.space.probed is None:
            return []
        domain, frame = self.space.probed.description, self.frame
        dims = {
            Axis(slot.payload, k): frame.solver.leader[size]
            for slot in frame.tensors
            for k, size in enumerate(frame.sizes[slot])
        }
        ragged = [name for name, each in domain.structures.items() if each.kind in RAGGED]
        totals = [domain.leader[Axis(name)] for name in ragged if dims.get(Axis(name, 0)) is dim]
        return [own for axis, own in dims.items() if domain.leader.get(axis) in totals and own in frame.dims]

    def preferences_for(self, example: Mapping[str, Any]) -> dict[Term, int]:
        frame, wished = self.frame, dict[Term, int]()
        for slot in [slot for slot in (*frame.tensors, *frame.scalars) if slot.payload in example]:
            own = example[slot.payload]
            wished |= dict(zip(frame.sizes[slot], own.shape, strict=False)) if slot.sort.is_tensor else {slot: own}
        return {lead: size for dim, size in wished.items() if (lead := frame.solver.leader[dim]) in frame.dims}

    def beside(self, example: Mapping[str, Any], most: int) -> Iterator[Step]:
        """One size of the example halved, doubled or in between. Kernels dispatch on the sizes of real models."""
        preferences = self.preferences_for(example)
        for dim, size in preferences.items():
            for other in dict.fromkeys([2 * size, size // 2, size * 3 // 2, 4 * size]):
                sizes = self._solved({dim: other} | preferences | {dim: other}, BESIDE) if other > 1 else None
                if sizes is not None and sizes[dim] != size and self.frame.cost(sizes) <= most:
                    yield Step(self.frame, ["normal"], sizes=sizes)

    def wide(self, budget: int) -> Iterator[Step]:
        """Many rows and many columns at once."""
        last = {self.frame.solver.leader[dim] for slot in self.frame.tensors for dim in self.frame.sizes[slot][-2:]}
        wanted = [dim for dim in self.frame.dims if dim in last]
        sizes = self.nearest(dict.fromkeys(wanted, _WIDE), budget)
        if sizes is not None:
            yield Step(self.frame, ["normal", "normal"], sizes=sizes)
        # An axis that comes in blocks gets an odd count of them, since kernels take two or four at a time.
        least = self._solved(dict.fromkeys(wanted, 1), BESIDE) or {}
        blocks = {dim: size for dim in wanted if (size := least.get(dim, 1)) >= _LEAST_BLOCK}
        odd = {dim: size * max(3, _WIDE // size | 1) for dim, size in blocks.items()}
        if odd and (sizes := self.nearest(odd | {dim: _WIDE for dim in wanted if dim not in odd}, _COMB_COST)):
            yield Step(self.frame, ["normal"], sizes=sizes)

    def long_sums(self, is_brief: bool) -> Iterator[Step]:
        """Each axis that is summed over, at a usual length and just past it."""
        frame = self.frame
        for dim in [dim for dim in frame.dims if dim in frame.summed and is_float(self.dtype)]:
            if (past := self.nearest({dim: _LONG_SUM + 3}, _COMB_COST)) is not None:
                yield from self.combs(past, 1)
            for lead, slot in enumerate(() if is_brief else frame.values):
                own = [frame.solver.leader[size] for size in frame.sizes[slot]]
                across = [other for other in own if other is not dim and other in frame.dims][-1:]
                lines = 1 if frame.gives_one_number or self._is_probed else _LONG_SUM // teeth(self.dtype)
                if dim in own and (sizes := self.nearest({dim: _LONG_SUM, **dict.fromkeys(across, lines)}, _COMB_COST)):
                    yield from (step for step in self.combs(sizes, _COMB_CASES) if step.lead == lead)

    @property
    def _is_probed(self) -> bool:
        """On whole numbers such a sum is exact, which shows any lost term at once."""
        return self.space.traits[0].is_polynomial

    def combs(self, sizes: Values, most: int) -> Iterator[Step]:
        """Cases in which, between them, each term of a long sum is one of few."""
        frame, seen = self.frame, set()
        for lead, slot in enumerate(frame.values if is_float(self.dtype) else ()):
            shape = frame.shape(slot, sizes)
            length = max(shape, default=0)
            if slot in frame.variant.given or length <= teeth(self.dtype) or shape in seen or 0 in shape:
                continue
            if frame.solver.leader[frame.sizes[slot][shape.index(length)]] not in frame.summed:
                continue
            seen.add(shape)
            count = math.ceil(length / teeth(self.dtype) / (math.prod(shape) // length))
            count = min(count, most, int(_COMB_COST // frame.cost(sizes)))
            if self._is_probed:
                yield Step(frame, ["integers"] * min(count, 4), lead=lead, sizes=sizes)
                continue
            yield Step(frame, ["comb"] * count, lead=lead, sizes=self._with_reals(sizes, _SLIGHT))
            if self.space.traits[0].has_exp:
                yield Step(frame, ["comb of logits"] * count, lead=lead, sizes=self._with_reals(sizes, 1.0))

    def _with_reals(self, sizes: Values, value: float) -> Values:
        """With each real parameter as near to this as the domain allows."""
        reals = {unknown: value for unknown in self.frame.solver.unknowns if unknown.sort is REAL}
        return (reals and self.frame.solver.solve(sizes | reals, self.random, [*self.frame.dims])) or sizes
