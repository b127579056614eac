"""The lines for `where`. If the condition marks out a box or single points, each branch runs only where it is used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from opsem.spec.patterns import Window, axes_in, box, conjuncts, in_order, is_equation, solutions
from opsem.spec.simplify import op
from opsem.spec.terms import TRUE, Kind, Term

if TYPE_CHECKING:
    from opsem.reference.rules import Planner

Branch = Callable[[Term], str]


def choice(planner: Planner, term: Term, branch: Branch) -> str:
    """`branch` gives the name of a branch's value."""
    condition, a, b = term.args
    if not axes_in(condition):
        return f"{branch(a)} if {planner.value(condition)} else {branch(b)}"
    found = _boxed(planner, term, branch) or _dotted(planner, term, branch)
    return found or f"select({planner.value(condition)}, {branch(a)}, {branch(b)})"


def _boxed(planner: Planner, term: Term, branch: Branch) -> str | None:
    condition, a, b = term.args
    windows, rest = box(condition)
    if not windows or (rest is not TRUE and axes_in(b)):
        return None
    planner.hoist([a, b], windows)
    others, remainder = box(op(Kind.NOT, condition))

    def piece(part: Term, cuts: Mapping[Term, Window]) -> str:
        for window in cuts.values():
            part = window.enter(part)
        value = planner.unless_empty([window.axis for window in cuts.values()], "None", lambda: branch(part))
        spans = [planner.values([w.start, w.step, w.axis.payload.extent]) for w in cuts.values()]
        places = [f"{planner.position(axis)}: ({', '.join(span)})" for axis, span in zip(cuts, spans, strict=True)]
        return f"({value}, {{{', '.join(places)}}})"

    pieces = piece(b, others if remainder is TRUE else {}), piece(op(Kind.WHERE, rest, a, b), windows)
    return f"assembled({', '.join(pieces)}, {planner.extents(windows)}, N)"


def _dotted(planner: Planner, term: Term, branch: Branch) -> str | None:
    """Along one axis the condition holds at a single point, and elsewhere the value is one constant."""
    condition, a, b = term.args
    for equation in filter(is_equation, conjuncts(condition)) if not axes_in(b) else ():
        value = op(Kind.WHERE, op(Kind.AND, *[part for part in conjuncts(condition) if part is not equation]), a, b)
        for axis, point in solutions(equation, reversed(in_order(axes_in(condition)))):
            if axis not in value.free:
                place = f"{planner.position(axis)}: ({planner.coordinate(point)}, {planner.extent(axis)})"
                return f"dotted({branch(value)}, {branch(b)}, {{{place}}}, N)"
    return None
