"""Roughly how many elements the reference touches for given sizes, so that a case can be held to a budget."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opsem.differential.generating.solver import formula, leaves
from opsem.reference.axes import in_order
from opsem.reference.costs import Visit, Work, Workload
from opsem.spec.sorts import BOOL
from opsem.spec.terms import Kind, Term, subterms

_GUESS = 4
"""For a size that depends on data which nothing limits."""
_WEIGHTS = {Work.ELEMENT: 1, Work.PRODUCT: 1 / 48, Work.SORT: 2, Work.STEP: 150, Work.PART: 300}
"""The time of each kind of work, in that of one element. BLAS is that much quicker, and a turn of Python slower."""


class _Guessing(dict[Term, Any]):
    def __missing__(self, key: Term) -> Any:
        return _GUESS


def _read(size: Term) -> set[Term]:
    """The tensors whose elements add up to a size, and not those that only steer it."""
    parts = subterms([size], lambda part: part.sort is not BOOL and part.kind not in (Kind.READ, Kind.MOD))
    return {part.args[0] for part in parts if part.kind is Kind.READ}


class Cost:
    """That of the largest grid, among the arguments' shapes and the work for the results.

    `ceilings` pairs tensors of integers with limits on their elements. A size that is read from one may be that great.
    """

    def __init__(
        self, shapes: Sequence[Sequence[Term]], results: Sequence[Term], ceilings: Sequence[tuple[Term, Term]] = ()
    ) -> None:
        workload = Workload()
        made = [workload.add(result) for result in results]
        visits = [*workload.visits, *[Visit(Work.ELEMENT, grid) for grid in (*made, *workload.tables)]]
        grids: list[tuple[float, tuple[Term, ...]]] = [(1, tuple(shape)) for shape in shapes]
        for work, grid, _ in visits:
            grids.append((_WEIGHTS[work], tuple(axis.payload.extent for axis in in_order(grid))))
        self._formulas = [(weight, [*map(formula, extents)]) for weight, extents in dict.fromkeys(grids)]
        parts = {part for _, extents in grids for extent in extents for part in leaves(extent)}
        self._limits = [(part, formula(most)) for part in parts for tensor, most in ceilings if tensor in _read(part)]

    def __call__(self, sizes: Mapping[Term, Any]) -> float:
        known = _Guessing(sizes)
        for part, most in self._limits:
            known[part] = max(known.get(part, 0), most(known))
        # An empty tensor with long axes is free for us, but not for a kernel that loops.
        return max([w * math.prod([max(1, size(known)) for size in sizes]) for w, sizes in self._formulas], default=1)
