"""Conditions that confine single axes to evenly spaced points, so that a branch need only run there."""

from collections.abc import Mapping
from dataclasses import dataclass

from opsem.reference.axes import Axis, affine, axes_in, conjuncts, extremum, in_order, is_equation, slack
from opsem.spec.simplify import minus, op, replace, rewrite
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, make


@dataclass(frozen=True)
class Window:
    """Evenly spaced points of the axis `whole`: start + step · axis."""

    whole: Term
    start: Term
    step: Term
    axis: Term
    quotients: Mapping[Term, Term]
    """Divisions that come out exactly at these points."""

    def enter(self, term: Term) -> Term:
        point = op(Kind.ADD, self.start, op(Kind.MUL, self.step, self.axis))
        return replace(rewrite(term, self.quotients), {self.whole: point})


def box(condition: Term) -> tuple[dict[Term, Window], Term]:
    """The windows to which a condition confines single axes, and the rest of the condition."""
    rest, windows = list(conjuncts(condition)), {}
    for axis in in_order(axes_in(condition)):
        start, stop, step, division, count = ZERO, axis.payload.extent, ONE, None, len(rest)
        for part in [part for part in rest if axes_in(part) == {axis}]:
            steps = affine(gap) if (gap := slack(part)) else None
            if steps:
                start, stop = _confined(start, stop, steps.get(axis, ZERO), steps[ONE])
                rest.remove(part)
            elif not division and (division := _exact_division(part, axis)):
                rest.remove(part)
        if division:
            a, b = division
            step = extremum("maximum", extremum("maximum", b, op(Kind.NEG, b)), ONE)
            start = op(Kind.ADD, start, op(Kind.MOD, op(Kind.NEG, replace(a, {axis: start})), step))
        if len(rest) < count:
            extent = op(Kind.NEG, op(Kind.FLOORDIV, minus(start, stop), step))
            new, quotients = make(Kind.VAR, INT, (), Axis(axis.payload.position, extent)), {}
            if division:
                first, pace = op(Kind.FLOORDIV, replace(a, {axis: start}), b), op(Kind.FLOORDIV, step, b)
                quotients[op(Kind.FLOORDIV, a, b)] = op(Kind.ADD, first, op(Kind.MUL, pace, new))
            windows[axis] = Window(axis, start, step, new, quotients)
    return windows, op(Kind.AND, *rest)


def _confined(start: Term, stop: Term, slope: Term, offset: Term) -> tuple[Term, Term]:
    """The part of a range in which slope · k + offset >= 0."""
    rises, falls = op(Kind.LT, ZERO, slope), op(Kind.LT, slope, ZERO)
    first = op(Kind.NEG, op(Kind.FLOORDIV, offset, slope))
    end = op(Kind.ADD, op(Kind.FLOORDIV, offset, op(Kind.NEG, slope)), ONE)
    otherwise = op(Kind.WHERE, op(Kind.OR, rises, op(Kind.LE, ZERO, offset)), stop, ZERO)
    return (
        op(Kind.WHERE, rises, extremum("maximum", start, first), start),
        op(Kind.WHERE, falls, extremum("minimum", stop, end), otherwise),
    )


def _exact_division(predicate: Term, axis: Term) -> tuple[Term, ...] | None:
    """a and b, if this says that b divides a, which is the axis plus a constant."""
    if is_equation(predicate) and predicate.args[0].kind is Kind.MOD and predicate.args[1] is ZERO:
        a, b = predicate.args[0].args
        if not axes_in(minus(a, axis), b):
            return a, b
    return None
