"""The inputs that meet some hypotheses, as Z3 sees them. Nothing found here is believed until it has been run."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce

import z3

from opsem.proofs.core.exact import Formula, Undecided
from opsem.proofs.core.facts import conjunction, normal, unfolded
from opsem.proofs.core.infinities import finite, over_reals
from opsem.proofs.core.trials import Example
from opsem.proofs.counterexamples.inputs import (
    Fill,
    counting,
    entry_count,
    place_of,
    sizes_of,
    value_of,
    with_rank,
    with_sizes,
)
from opsem.proofs.counterexamples.models import Models, exactly
from opsem.spec.expr import Expr, function
from opsem.spec.ranked import picks_axes
from opsem.spec.simplify import MOST_AXES, at, build, call, implies, inside, length, op, replace, simplify
from opsem.spec.sorts import INDEX, INT, REAL
from opsem.spec.terms import (
    FALSE,
    FOLDS,
    ZERO,
    Kind,
    Term,
    conjuncts,
    const,
    contains,
    make,
    node,
    outside_binders,
    substitute,
    variable,
    zero_of,
)
from opsem.spec.traces import Trace

_MOST_SOLVED, _MOST_UNROLLED = 150, 60_000
"""The elements that Z3 is asked for at once, and the nodes of the claims about them."""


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
        if len(done) > _MOST_UNROLLED:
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


def _plain_function(given: Term, style: int) -> Term:
    """One that meets many hypotheses about a whole type: zero, an argument, or the sum of the arguments."""
    *takes, gives = given.sort.parts

    def value(*arguments: Expr) -> Expr:
        alike = [argument for argument in arguments if argument.term.sort is gives]
        if style and alike:
            return reduce(Expr.__add__, alike) if style == 2 and gives in (INT, REAL) else alike[0]
        return Expr(zero_of(gives) if gives.is_scalar else make(Kind.LIST, gives))

    return function(takes, value)


def spaces(trace: Trace, hypotheses: Sequence[Term], claim: Term = FALSE, brief: bool = False) -> list[Space]:
    """Where to look for inputs that meet the hypotheses and break the claim.

    A hypothesis about a whole type cannot be run, so it is left to be proved of particular functions.
    """
    hypotheses = conjuncts(*hypotheses)
    bounded = [hypothesis for hypothesis in hypotheses if not contains(normal(hypothesis), Kind.EVERY)]
    functions = [given for given in trace.variables if given.sort.is_function]
    if len(bounded) == len(hypotheses) or not functions:
        return [Space(trace, bounded, claim, {}, brief)]
    choices = [{given: _plain_function(given, style) for given in functions} for style in (2, 1, 0)]
    return [Space(trace, bounded, claim, formulas, brief) for formulas in choices]


class Space:
    """Z3 proposes ranks here, then sizes in a `Layout`, then elements in a `Box`."""

    def __init__(
        self, trace: Trace, hypotheses: Sequence[Term], claim: Term, formulas: Mapping[Term, Term], brief: bool
    ) -> None:
        self.trace, self.formulas, self.brief = trace, formulas, brief
        *self.hypotheses, self.claim = [substitute(part, formulas) for part in (*hypotheses, claim)]
        picks = picks_axes(trace)
        self.groups: dict[Term, list[Term]] = {}
        for given in trace.variables:
            if given.sort.is_seq and given.sort.element.is_tensor:
                self.groups[given] = [length(given), length(_extent(at(given, ZERO)))]
            elif given.sort.is_tensor or given.sort is INDEX:
                self.groups[given] = [length(_extent(given))]
            elif given in picks:
                self.groups[given] = [given]
        self.unknowns = [unknown for group in self.groups.values() for unknown in group]
        """Each rank and length of a list, and each integer that picks an axis."""
        self.context = z3.Context()

    @cached_property
    def models(self) -> Models:
        limits = [inside(unknown, const(MOST_AXES + 1)) for unknown in self.unknowns if unknown.kind is Kind.LEN]
        claims = [*map(over_reals, self.hypotheses), op(Kind.NOT, over_reals(self.claim)), *limits]
        return Models(claims, self.unknowns, self.context, self.brief)


def _at(term: Term, values: Mapping[Term, Term]) -> Term:
    return finite(replace(simplify(term), values))


class Layout:
    def __init__(self, space: Space, ranks: Mapping[Term, int]) -> None:
        self.space, self.ranks = space, ranks
        ranked = {given: with_rank(given, *[ranks[u] for u in group]) for given, group in space.groups.items()}
        self.spelt = {given: ranked.get(given, given) for given in space.trace.variables}
        self.sizes = [size for value in self.spelt.values() for size in sizes_of(value)]
        self.places: list[Term] = []
        """Where the claim fails."""
        denied = op(Kind.NOT, _peeled(_at(space.claim, ranked), self.places))
        hypotheses = [_at(hypothesis, ranked) for hypothesis in space.hypotheses]
        self.models = Models([*hypotheses, denied], [*self.sizes, *self.places], space.context, space.brief)


class Box:
    def __init__(self, layout: Layout, model: Mapping[Term, int]) -> None:
        self.layout, self.space = layout, layout.space
        self.sizes = {size: model[size] for size in layout.sizes}
        self.likely = [model[place] for place in layout.places]
        numbers = {size: const(value) for size, value in self.sizes.items()}
        self.sized = {given: with_sizes(value, numbers) for given, value in layout.spelt.items()}
        self.count = sum(map(entry_count, self.sized.values()))

    def example(self, fill: Fill) -> Example:
        values = {given: value_of(value, fill) for given, value in self.sized.items()}
        return values | {given: Formula(formula) for given, formula in self.space.formulas.items()}

    @cached_property
    def _cells(self) -> tuple[Models, dict[Term, tuple[Term, tuple[Term, ...]]]] | None:
        """The claims in terms of single elements, and the place of each."""
        if self.count > _MOST_SOLVED:
            return None
        try:
            done: dict[Term, Term] = {}
            parts = [*self.space.hypotheses, node(Kind.NOT, self.space.claim)]
            claims = [_unrolled(_at(part, self.sized), done) for part in parts]
        except Undecided, RecursionError:
            return None
        closed = [part for part in outside_binders(*claims) if part.sort.is_scalar]
        cells = {cell: place_of(cell) for cell in closed if cell.kind in (Kind.VAR, Kind.READ, Kind.AT, Kind.APPLY)}
        cells = {cell: place for cell, place in cells.items() if all(part.sort.is_scalar for part in place[1])}
        unknowns = list(dict.fromkeys([*cells, *[part for _, place in cells.values() for part in place]]))
        return (Models(claims, unknowns, self.space.context), cells) if cells else None

    def solved(self, *wanted: Fill) -> Fill | None:
        """Elements that Z3 finds: like those of these fills where it can, or with no fill small whole numbers."""
        if self._cells is None:
            return None
        models, cells = self._cells
        groups = [
            exactly({cell: fill(cells[cell][0], cell.sort, (), k) for k, cell in enumerate(cells)}) for fill in wanted
        ]
        model = models.near(*groups) if wanted else models.simple()
        if model is None:
            return None
        table = {(whole, *[model[part] for part in place]): model[cell] for cell, (whole, place) in cells.items()}
        others = wanted[0] if wanted else counting
        return lambda whole, sort, place, flat: table.get((whole, *place), others(whole, sort, place, flat))
