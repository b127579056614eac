"""Short names for the terms that every part of the compiler builds."""

from collections.abc import Container, Iterable
from functools import partial

from opsem.compiler.steps import Axes, NotCompiled, Terms, is_static
from opsem.reference.patterns import Axis, affine, axes_in, ceiling, extremum, in_order, new_axis
from opsem.spec.simplify import at, op, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, make

add = partial(op, Kind.ADD, ZERO)
times = partial(op, Kind.MUL, ONE)
negative = partial(op, Kind.NEG)
floordiv = partial(op, Kind.FLOORDIV)
modulo = partial(op, Kind.MOD)
least = partial(extremum, "minimum")
greatest = partial(extremum, "maximum")
less = partial(op, Kind.LT)
at_most = partial(op, Kind.LE)
equal = partial(op, Kind.EQ)
both = partial(op, Kind.AND, TRUE)
either = partial(op, Kind.OR, FALSE)
negated = partial(op, Kind.NOT)
where = partial(op, Kind.WHERE)


def extent(axis: Term) -> Term:
    found: Term = axis.payload.extent
    return found


def volume(axes: Iterable[Term]) -> Term:
    return times(*map(extent, axes))


def is_empty(axes: Terms) -> Term:
    return either(*[at_most(extent(axis), ZERO) for axis in axes])


def resized(axis: Term, size: Term) -> Term:
    return make(Kind.VAR, INT, (), Axis(axis.payload.position, size))


def axes_of(*terms: Term) -> Axes:
    """Those that the terms mention, in order."""
    return tuple(in_order(axes_in(*terms)))


def axes_for(shape: Iterable[Term], *beside: Term) -> Axes:
    """A new axis for each size."""
    axes = beside
    for size in shape:
        axes += (new_axis(size, axes),)
    return axes[len(beside) :]


def axes_of_tensor(tensor: Term, *beside: Term) -> Axes:
    shape = op(Kind.SHAPE, tensor)
    if shape.kind is not Kind.LIST:
        raise NotCompiled("a rank is above 64 or depends on data")
    return axes_for(map(ceiling, shape.args), *beside)


def size_of(tensor: Term, dim: Term) -> Term:
    return at(op(Kind.SHAPE, tensor), dim)


def without(terms: Terms, dropped: Container[Term]) -> Axes:
    return tuple(term for term in terms if term not in dropped)


def renamed(term: Term, axes: Terms, points: Terms) -> Term:
    return replace(term, dict(zip(axes, points, strict=True)))


def row_major(index: Terms, shape: Iterable[Term]) -> Term:
    position = ZERO
    for element, size in zip(index, shape, strict=True):
        position = add(times(position, size), element)
    return position


def static_steps(term: Term) -> dict[Term, Term] | None:
    """An affine integer whose start and steps the host knows."""
    steps = affine(term)
    return steps if steps and all(map(is_static, steps.values())) else None
