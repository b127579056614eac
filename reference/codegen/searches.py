"""The lines that sort the points of a fold by their keys, and count or pick among them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opsem.reference import patterns
from opsem.reference.patterns import Cut, Grouping, Nest, Search, Selection, axes_in, new_axis, read, tabulated
from opsem.spec.simplify import minus
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import Term

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner


def _groups(planner: Planner, grouping: Grouping, wanted: tuple[Term, ...], cut: Cut | None = None) -> str:
    """The name of the runtime's `Groups`."""
    ranked = cut if cut and cut.rank is not grouping.axes[-1] else None

    def compute() -> str:
        keys = [planner.compared(key, other, key) for key, other in zip(grouping.keys, wanted, strict=True)]
        rank = _side(planner, ranked, ranked.rank) if ranked else None
        return f"Groups([{', '.join(keys)}], {rank}, {planner.extents(grouping.axes)}, N)"

    terms = (*grouping.keys, ranked.rank if ranked else grouping.axes[-1])
    tables = [tabulated(grouping.axes, term) for term in terms]
    return planner.kept(tables, ranked and ranked.is_mirrored, compute)


def _side(planner: Planner, cut: Cut, side: Term) -> str:
    return f"comparable({planner.compared(cut.rank, cut.bound, side)}, {cut.is_mirrored})"


def located(planner: Planner, found: Search | Selection) -> tuple[str, str]:
    """The groups, and which of them is wanted."""

    def compute() -> tuple[str, str]:
        groups = _groups(planner, found.grouping, found.wanted, found.cut if isinstance(found, Search) else None)
        wanted = [planner.compared(key, it, it) for key, it in zip(found.grouping.keys, found.wanted, strict=True)]
        return groups, planner.let(f"{groups}.find([{', '.join(wanted)}])")

    return planner.remembered(found, compute)


def rising(found: Search) -> tuple[Term, Term] | None:
    """If the search counts the entries of one integer vector that are below an axis: that vector, and the axis."""
    if not (found.is_count and found.cut and not found.wanted and len(found.grouping.axes) == 1):
        return None
    for axis in axes_in(found.cut.bound) if found.cut.rank.sort is INT else ():
        if not axes_in(shift := minus(found.cut.bound, axis)):
            return tabulated(found.grouping.axes, minus(found.cut.rank, shift)), axis
    return None


def counted(planner: Planner, found: Search) -> str:
    """How many points the search finds, before the guards that it leaves."""
    if own := patterns.place(found):
        groups = _groups(planner, own.grouping, own.grouping.keys)
        return f"{groups}.places({planner.extents(own.grouping.axes)}, N){' + 1' * own.own}"
    groups, group = located(planner, found)
    if found.cut is None:
        return f"{groups}.size_of({group})"
    return f"{groups}.below({group}, {_side(planner, found.cut, found.cut.bound)}, {found.cut.is_strict})"


def selected(planner: Planner, found: Selection) -> str:
    def compute() -> str:
        groups, group = located(planner, found)
        return f"{groups}.selected({group}, {number}, {found.shift}, {most}, N)"

    number, most = planner.let(planner.coordinate(found.number)), planner.value(found.most)
    chosen = planner.let(planner.unless_empty(found.grouping.axes, "None", compute))
    return f"np.where(coordinates({number}, 1, N) < 0, 0, {most}) if {chosen} is None else {chosen}"


def among_members(planner: Planner, nest: Nest) -> Nest | None:
    """In the turn of a list whose position a key must equal, the fold over the points with that key alone."""
    if planner.turn is None:
        return None
    nest = patterns.congruent(nest, lambda wanted: planner.turn in wanted.free)
    for guard in nest.guards:
        key, wanted = patterns.equation(nest, guard) or (guard, guard)
        if planner.turn in wanted.free - key.free and not axes_in(wanted) and len(axes_in(key)) == 1:
            (axis,) = axes_in(key)
            groups, group = located(planner, Search(Grouping((axis,), (key,)), (wanted,), None, nest))
            members = planner.let(f"{groups}.members({group})")
            step = new_axis(planner.symbol(planner.let(f"{members}[0]"), INT), nest.grid)
            points = planner.symbol(planner.let(f"{members}[1]"), tensor_of(INT))
            return planner.with_tables(nest.without(guard), axis).changed({axis: read(points, [step])}, [step])
    return None
