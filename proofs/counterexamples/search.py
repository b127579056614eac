"""Finds a small input that meets some hypotheses and breaks a claim.

Z3 proposes ranks, then sizes, then entries, each smallest first. An input counts only once the exact
reference has confirmed it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from opsem.proofs.core.exact import Lazy, Undecided, Undefined, exact
from opsem.proofs.core.facts import conjunction, normal, unfolded
from opsem.proofs.counterexamples.inputs import (
    entry_count,
    made_up,
    place_of,
    sizes_of,
    value_of,
    with_rank,
    with_sizes,
)
from opsem.proofs.counterexamples.models import Models, TooHard
from opsem.spec.ranked import picks_axes
from opsem.spec.simplify import (
    MOST_AXES,
    at,
    build,
    call,
    implies,
    inside,
    length,
    op,
    replace,
    simplify,
)
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import FOLDS, ZERO, Kind, Term, const, outside_binders, variable
from opsem.spec.traces import Trace

Example = dict[Term, Any]

_MOST_LAYOUTS, _MOST_SIZES, _MOST_INPUTS, _BRIEF_INPUTS = 48, 24, 300, 40
_MOST_ENTRIES, _MOST_SOLVED, _MOST_UNDECIDED = 150, 30, 4
_STYLES, _MORE_STYLES, _FEW_ENTRIES = 3, 20, 4
_WORK = 60_000


def _extent(whole: Term) -> Term:
    return op(Kind.SHAPE, whole) if whole.sort.is_tensor else whole


def _peeled(claim: Term, points_named: list[Term]) -> Term:
    """The claim with a new variable for each outer ∀. It is false for some value of them if the claim is."""
    if claim.kind in (Kind.AND, Kind.OR):
        return op(claim.kind, *[_peeled(part, points_named) for part in claim.args])
    if claim.kind in (Kind.ALL, Kind.EVERY) and claim.args[-1].sort.parts[0] is INT:
        point = variable(f"k{len(points_named)}", INT)
        points_named.append(point)
        body = _peeled(call(claim.args[-1], point), points_named)
        return implies(inside(point, claim.args[0]), body) if claim.kind is Kind.ALL else body
    return claim


def _unrolled(term: Term, done: dict[Term, Term]) -> Term:
    """With each short sum, maximum, ∀ and recursion written out."""
    if term not in done:
        if len(done) > _WORK:
            raise Undecided("too much work")
        result = term
        if term.kind is not Kind.LAMBDA and term.args:
            result = build(term.kind, term.sort, tuple(_unrolled(arg, done) for arg in term.args), term.payload)
        count = result.args[0] if result.kind in (*FOLDS, Kind.RECURSE) else None
        if count and count.kind is Kind.CONST and count.payload <= MOST_AXES:
            if result.kind is Kind.ALL:
                parts = [_unrolled(call(result.args[1], const(k)), done) for k in range(count.payload)]
                result = conjunction(parts)
            elif result.kind is not Kind.MAX:
                result = _unrolled(unfolded(result), done)
            elif count.payload > 0:
                last, before = call(result.args[1], const(count.payload - 1)), const(count.payload - 1)
                rest = op(Kind.MAX, before, result.args[1]) if before.payload else last
                result = _unrolled(build(Kind.MATH, result.sort, (rest, last), "maximum"), done)
        elif result is not term and any(part.kind in FOLDS or part.kind is Kind.RECURSE for part in result.args):
            result = _unrolled(result, done) if result not in done else done[result]
        done[term] = result
    return done[term]


class _Search:
    def __init__(self, trace: Trace, hypotheses: Sequence[Term], claim: Term, lenient: bool, brief: bool) -> None:
        self.trace, self.hypotheses, self.claim, self.lenient = trace, hypotheses, claim, lenient
        self.brief = brief
        self.inputs_left, self.solved_left = (_BRIEF_INPUTS, 0) if brief else (_MOST_INPUTS, _MOST_SOLVED)

    def run(self) -> Example | None:
        for values in islice(self._layouts(), _MOST_LAYOUTS):
            found = self._sized(values)
            if found is not None or self.inputs_left <= 0:
                return found
        return None

    def _layouts(self) -> Iterator[dict[Term, Term]]:
        """Each parameter with its rank fixed, and with its value if that picks an axis."""
        picks = picks_axes(self.trace)
        unknowns: dict[Term, list[Term]] = {}
        for given in self.trace.variables:
            if given.sort.is_seq and given.sort.element.is_tensor:
                unknowns[given] = [length(given), length(_extent(at(given, ZERO)))]
            elif given.sort.is_tensor or given.sort is INDEX:
                unknowns[given] = [length(_extent(given))]
            elif given in picks:
                unknowns[given] = [given]
        every = [unknown for group in unknowns.values() for unknown in group]
        limits = [inside(unknown, const(MOST_AXES + 1)) for unknown in every if unknown.kind is Kind.LEN]
        models = Models([*map(normal, self.hypotheses), op(Kind.NOT, normal(self.claim)), *limits], every, self.brief)
        for model in models.ascending(every):
            yield {given: with_rank(given, *[model[u] for u in group]) for given, group in unknowns.items()}

    def _sized(self, ranked: dict[Term, Term]) -> Example | None:
        hypotheses = [replace(simplify(hypothesis), ranked) for hypothesis in self.hypotheses]
        places: list[Term] = []
        claim = _peeled(replace(simplify(self.claim), ranked), places)
        spelt = {given: ranked.get(given, given) for given in self.trace.variables}
        sizes = [size for value in spelt.values() for size in sizes_of(value)]
        models = Models([*hypotheses, op(Kind.NOT, claim)], [*sizes, *places], self.brief)
        for model in islice(models.ascending(sizes), _MOST_SIZES):
            self.inputs_left -= 1
            if self.inputs_left < 0:
                break
            numbers = {size: const(model[size]) for size in sizes}
            sized = {given: with_sizes(value, numbers) for given, value in spelt.items()}
            at_places = {place: model[place] for place in places}
            for entry in self._entries(sized):
                example = {given: value_of(value, entry) for given, value in sized.items()}
                if self._confirms(example, claim, at_places):
                    return example
        return None

    def _entries(self, sized: dict[Term, Term]) -> Iterator[Callable[..., Any]]:
        """Ways to give each entry a value, from the whole that holds it and its place there."""
        entries = sum(map(entry_count, sized.values()))
        styles = _STYLES if self.brief or entries > _FEW_ENTRIES else _MORE_STYLES
        yield from (partial(made_up, style) for style in range(styles))
        if entries > _MOST_ENTRIES or self.solved_left <= 0:
            return
        self.solved_left -= entries > 0
        try:
            done: dict[Term, Term] = {}
            parts = [*self.hypotheses, op(Kind.NOT, simplify(self.claim))]
            claims = [_unrolled(replace(simplify(part), sized), done) for part in parts]
        except (Undecided, RecursionError):
            return
        closed = [part for part in outside_binders(*claims) if part.sort.is_scalar]
        cells = {cell: place_of(cell) for cell in closed if cell.kind in (Kind.VAR, Kind.READ, Kind.AT, Kind.APPLY)}
        cells = {cell: place for cell, place in cells.items() if all(part.sort.is_scalar for part in place[1])}
        unknowns = list(dict.fromkeys([*cells, *[part for _, place in cells.values() for part in place]]))
        if (model := Models(claims, unknowns).simple()) is not None:
            table = {(whole, *[model[part] for part in place]): model[cell] for cell, (whole, place) in cells.items()}
            yield lambda whole, sort, place, flat: table.get((whole, *place), made_up(0, whole, sort, place, flat))

    def _confirms(self, example: Example, claim: Term, places: Mapping[Term, int]) -> bool:
        for hypothesis in self.hypotheses:
            try:
                if not exact(hypothesis, example, _WORK):
                    return False
            except Undefined:
                if not self.lenient:
                    return False
            except Undecided:
                return False
        for term, values in ((self.claim, example), (claim, {**example, **places})):
            try:
                return not exact(term, values, _WORK)
            except Undefined:
                return False
            except Undecided:
                self.inputs_left -= _MOST_INPUTS // _MOST_UNDECIDED * (term is claim and _is_large(example))
                continue  # too large to run whole, but Z3 has said where to look
        return False


def _is_large(example: Example) -> bool:
    extents = [value.extent for value in example.values() if isinstance(value, Lazy)]
    return any(math.prod(extent if isinstance(extent, tuple) else [extent]) > _WORK for extent in extents)


def find(
    trace: Trace, hypotheses: Sequence[Term], claim: Term, lenient: bool = False, brief: bool = False
) -> Example | None:
    """With `lenient`, a hypothesis may be undefined: the claim is then about that. `brief` gives up early."""
    with suppress(TooHard):
        return _Search(trace, hypotheses, claim, lenient, brief).run()
    return None
