"""Binders opened onto axes, and what can be read off an integer or a predicate along them.

An `Axis` is a variable that knows its extent. An opened term means the same wherever it stands, so equal terms can
share one value.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from opsem.spec import polynomials, terms
from opsem.spec.polynomials import Polynomial, as_term, difference, polynomial
from opsem.spec.simplify import at, build, call, minus, op
from opsem.spec.sorts import INDEX, INT, REAL
from opsem.spec.terms import ONE, ZERO, Kind, Term, bind, const, make, subterms


@dataclass(frozen=True, repr=False)
class Axis:
    """The payload of a variable that takes every value below `extent`, which mentions no axis."""

    position: int
    extent: Term

    def __repr__(self) -> str:
        return f"axis{self.position}:{self.extent.digest}"


@dataclass(frozen=True, repr=False)
class Table:
    """The payload of a variable that stands for a tensor without axes, so that a read of it stays a read."""

    tensor: Term

    def __repr__(self) -> str:
        return f"table:{self.tensor.digest}"


def axes_in(*terms: Term) -> frozenset[Term]:
    return frozenset([free for term in terms for free in term.free if type(free.payload) is Axis])


def in_order(axes: Iterable[Term]) -> list[Term]:
    return sorted(axes, key=lambda axis: axis.payload.position)


def new_axis(extent: Term, beside: Iterable[Term]) -> Term:
    """An axis at the first position that the others leave free."""
    taken = {axis.payload.position for axis in beside}
    return make(Kind.VAR, INT, (), Axis(next(k for k in count() if k not in taken), extent))


def tabulated(axes: Sequence[Term], body: Term) -> Term:
    """The tensor of a term's values along its axes."""
    shape = make(Kind.LIST, INDEX, tuple(axis.payload.extent for axis in axes))
    return op(Kind.TENSOR, shape, bind(axes, body, build))


def opened(tensor: Term) -> tuple[list[Term], Term]:
    """The axes of a tensor that is given by a formula, and its element along them."""
    axes: list[Term] = []
    for size in tensor.args[0].args:
        axes.append(new_axis(size, axes))
    return axes, call(tensor.args[1], *axes)


def read(tensor: Term, index: Sequence[Term]) -> Term:
    return op(Kind.READ, tensor, make(Kind.LIST, INDEX, tuple(index)))


def looked_up(term: Term) -> Term:
    """The same term as a read of the table of its values, which is computed once whatever the axes become."""
    axes = in_order(axes_in(term))
    tensor = tabulated(axes, term)
    return read(make(Kind.VAR, tensor.sort, (), Table(tensor)), axes)


@lru_cache(maxsize=1 << 12)
def linear(term: Term) -> Mapping[Term, Term] | None:
    """An integer as a coefficient for each factor that has axes, and the rest under ONE."""
    parts: dict[Term, list[Polynomial]] = {}
    for factors, number in polynomial(term).items():
        varying = [factor for factor in factors if axes_in(factor)]
        if len(varying) > 1:
            return None
        rest = tuple(factor for factor in factors if factor not in varying)
        parts.setdefault(varying[0] if varying else ONE, []).append({rest: number})
    return {factor: as_term(polynomials.total(part)) for factor, part in parts.items()}


def affine(term: Term) -> dict[Term, Term] | None:
    """An integer as a step for each axis, and a start under ONE. Neither mentions an axis."""
    parts = linear(term)
    if parts is None:
        return None
    steps = {ONE: ZERO}
    for factor, coefficient in parts.items():
        own = {factor: ONE}
        if factor.kind is Kind.WHERE and not axes_in(factor.args[0]):
            a, b = map(affine, factor.args[1:])
            if a is None or b is None:
                return None
            own = {key: op(Kind.WHERE, factor.args[0], a.get(key, ZERO), b.get(key, ZERO)) for key in {**a, **b}}
        elif factor.args:
            return None
        for key, step in own.items():
            steps[key] = op(Kind.ADD, steps.get(key, ZERO), op(Kind.MUL, coefficient, step))
    return steps


def flat_position(tensor: Term, index: Sequence[Term]) -> Term | None:
    """The row-major position, if the index is that position taken apart."""
    if len(index) < 2 or index[-1].kind is not Kind.MOD:
        return None
    position, inner = index[-1].args[0], ONE
    for k in reversed(range(len(index))):
        size = at(op(Kind.SHAPE, tensor), const(k))
        if index[k] is not op(Kind.MOD, op(Kind.FLOORDIV, position, inner), size):
            return None
        inner = op(Kind.MUL, inner, size)
    return op(Kind.MOD, position, inner)


def conjuncts(predicate: Term) -> tuple[Term, ...]:
    """Those of a negated disjunction too, which the prover leaves whole."""
    if predicate.kind is Kind.NOT and predicate.args[0].kind is Kind.OR:
        return tuple(part for arg in predicate.args[0].args for part in conjuncts(op(Kind.NOT, arg)))
    return terms.conjuncts(predicate)


@lru_cache(maxsize=1 << 12)
def slack(predicate: Term) -> Term | None:
    """For an inequality of integers, the integer that is not negative exactly where it holds."""
    if predicate.kind is Kind.NOT:
        opposite = slack(predicate.args[0])
        return opposite and minus(const(-1), opposite)
    if predicate.kind not in (Kind.LT, Kind.LE) or predicate.args[0].sort is not INT:
        return None
    return minus(minus(predicate.args[1], predicate.args[0]), ONE if predicate.kind is Kind.LT else ZERO)


def root_of(gap: Polynomial, axis: Term) -> Term | None:
    """The value of the axis at which the gap is 0, if it can be read off."""
    sign = gap.get((axis,))
    if sign not in (1, -1):
        return None
    root = as_term(polynomials.total([{(axis,): 1}, polynomials.scaled(gap, -sign)]))
    return None if axis in root.free else root


def is_count(term: Term) -> bool:
    return term.kind is Kind.SUM and term.args[1].body.kind is Kind.WHERE and term.args[1].body.args[1:] == (ONE, ZERO)


def has_sum(term: Term) -> bool:
    """Whether its bits depend on the order of a sum, those of stored tensors aside."""
    parts = subterms([term], lambda part: part.kind is not Kind.TENSOR)
    return any(part.kind is Kind.SUM and part.sort is REAL for part in parts)


def is_equation(guard: Term) -> bool:
    return guard.kind is Kind.EQ and guard.args[0].sort is INT


def solutions(guard: Term, axes: Iterable[Term]) -> Iterator[tuple[Term, Term]]:
    for axis in axes if is_equation(guard) else ():
        if root := root_of(difference(*guard.args), axis):
            yield axis, root


def extremum(name: str, a: Term, b: Term) -> Term:
    return build(Kind.MATH, INT, (a, b), name)
