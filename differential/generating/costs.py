"""Roughly how many entries the reference touches for given sizes, so that a case can be held to a budget."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opsem.differential.generating.solver import formula, leaves
from opsem.spec.sorts import INT
from opsem.spec.terms import FOLDS, Kind, Term, conjuncts

_GUESS = 4
"""For a size that depends on data."""
_MATRIX_PRODUCT, _SORTED, _LIST_ITEM, _STEP = 1 / 48, 2, 300, 150
"""What one of these costs, in entries."""

_Grid = tuple[float, tuple[Term, ...]]
"""The cost of one point, and the extents."""
_Extents = Mapping[Term, Term]


class _Guessing(dict[Term, Any]):
    def __missing__(self, key: Term) -> Any:
        return _GUESS


class Cost:
    def __init__(self, shapes: Sequence[Sequence[Term]], results: Sequence[Term]) -> None:
        self._seen: set[tuple[Term, tuple[Term, ...]]] = set()
        grids = [*[(1.0, tuple(shape)) for shape in shapes], *[g for r in results for g in self._grids(r, {})]]
        self._formulas = [(weight, [*map(formula, extents)]) for weight, extents in dict.fromkeys(grids)]

    def __call__(self, sizes: Mapping[Term, Any]) -> float:
        known = _Guessing(sizes)
        # An empty tensor with long axes is free for us, but not for a kernel that loops.
        return max([w * math.prod([max(1, size(known)) for size in sizes]) for w, sizes in self._formulas], default=1)

    def _grids(self, term: Term, extents: _Extents) -> Iterator[_Grid]:
        kind, args = term.kind, term.args
        key = term, tuple(extent for bound, extent in extents.items() if bound in term.free)
        if not args or key in self._seen:
            return
        self._seen.add(key)
        if kind in (*FOLDS, Kind.TENSOR, Kind.SEQ, Kind.RECURSE):
            own = args[0].args if kind is Kind.TENSOR else [args[0]]
            inner = {bound: extent for bound, extent in extents.items() if bound in term.free}
            for bound, extent in zip(args[-1].variables, own, strict=False):
                # A count that follows an outer position is at most that position's own.
                inner[bound] = next((outer for k, outer in inner.items() if k in leaves(extent)), extent)
            if kind in FOLDS:
                yield from _folded(term, inner)
            elif kind is Kind.TENSOR or args[-1].body.sort.is_scalar:
                yield 1.0, tuple(inner[bound] for bound in args[-1].variables[: len(own)])
            if kind is Kind.RECURSE and args[1].sort.is_scalar:
                yield _STEP, (inner[args[-1].variables[0]],)
            if kind is Kind.SEQ and term.sort.element.parts:
                yield _LIST_ITEM, (args[0],)
                yield from ((w, (args[0], *sizes)) for w, sizes in list(self._grids(args[1].body, inner)))
                return
            extents = inner
        for arg in args:
            yield from self._grids(arg.body if arg.kind is Kind.LAMBDA else arg, extents)


def _folded(fold: Term, extents: _Extents) -> Iterator[_Grid]:
    body, own, guards = fold.args[1].body, fold.args[1].variables, [fold.args[0]]
    while body.kind is Kind.WHERE and body.args[2].kind is Kind.CONST:
        guards += conjuncts(body.args[0])
        body = body.args[1]
    if body.kind in FOLDS:
        return

    def grid(*free: Term) -> tuple[Term, ...]:
        return tuple(extent for bound, extent in extents.items() if bound in free)

    if body.kind is Kind.CONST and body.sort is INT:  # counts are looked up in what has been sorted
        yield _SORTED, grid(*own)
        return
    # Equations alone make a scatter, and one limit alone a running sum. Neither loops over what only it mentions.
    outer = [guard for guard in guards if grid(*guard.free.difference(body.free, own))]
    is_scatter = all(guard.kind is Kind.EQ for guard in outer)
    is_running = len(outer) == 1 and all(side.sort is INT for side in outer[0].args if side.sort.is_scalar)
    free = (*body.free, *own, *[bound for guard in outer if not (is_scatter or is_running) for bound in guard.free])
    yield _MATRIX_PRODUCT if body.kind is Kind.MUL else 1.0, grid(*free)
    if body.kind is Kind.MUL:
        yield from ((1.0, grid(*factor.free)) for factor in body.args)
