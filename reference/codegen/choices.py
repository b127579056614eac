"""The lines for `where`. If the condition marks out a box or single points, each branch runs only where it is used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from opsem.reference import patterns
from opsem.reference.patterns import Window, axes_in, box, conjuncts, in_order, is_equation, new_axis, solutions
from opsem.spec.simplify import op, replace, rewrite
from opsem.spec.terms import ONE, TRUE, Kind, Term, const, subterms

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner

Branch = Callable[[Term], str]


def choice(planner: Planner, term: Term, branch: Branch) -> str:
    """`branch` gives the name of a branch's value."""
    condition, a, b = term.args
    if not axes_in(condition):
        return f"{branch(a)} if {planner.value(condition)} else {branch(b)}"
    found = (rule(planner, term, branch) for rule in (_boxed, _dotted, _marked, _dotted_by_segment))
    return next(filter(None, found), None) or _dense(planner, term, branch)


def _dense(planner: Planner, term: Term, branch: Branch) -> str:
    condition, a, b = term.args
    return f"select({planner.value(condition)}, {branch(a)}, {branch(b)})"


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
                return f"dotted({branch(value)}, {branch(b)}, {planner.keys({axis: point})}, {{}}, N)"
    return None


def _marked(planner: Planner, term: Term, branch: Branch) -> str | None:
    """One constant at the places that some point's keys name, and another elsewhere."""
    for nowhere, blank, mark in patterns.both_ways(term) if not axes_in(*term.args[1:]) else ():
        if nowhere.kind is Kind.ALL:
            claim = patterns.nest(nowhere, with_premises=True)
            keys, rest = patterns.scatter(claim.changed({}, guards=[op(Kind.NOT, claim.body)]))
            if keys and not rest.guards:
                return _dots(planner, keys, claim.axes, branch(mark), branch(blank))
    return None


def _dotted_by_segment(planner: Planner, term: Term, branch: Branch) -> str | None:
    """The condition names a single point in each segment of an axis, and both branches are constants."""
    condition, a, b = term.args
    for segment in subterms([condition]) if is_equation(condition) and not axes_in(a, b) else ():
        if (
            patterns.is_count(segment)
            and not segment.level
            and len(axes_in(segment)) == 1
            and not axes_in(segment.args[0])
        ):
            each = new_axis(op(Kind.ADD, segment.args[0], ONE), axes_in(condition))
            for axis, point in solutions(rewrite(condition, {segment: each}), axes_in(segment)):
                planner.hoist([condition], axes_in(condition))
                is_inside = op(Kind.EQ, replace(segment, {axis: point}), each)
                key = op(Kind.WHERE, is_inside, point, const(-1))
                return planner.either(
                    f"are_wide({planner.extent(axis)}, {planner.extent(each)})",
                    partial(_dots, planner, {axis: key}, [each], branch(a), branch(b)),
                    partial(_dense, planner, term, branch),
                )
    return None


def _dots(planner: Planner, keys: Mapping[Term, Term], points: Sequence[Term], mark: str, blank: str) -> str:
    def scattered() -> str:
        return f"dotted({mark}, {blank}, {planner.keys(keys)}, {planner.extents(points)}, N)"

    return planner.unless_empty(points, blank, scattered)
