"""The lines for a fold over segments whose lengths come from data. The lengths decide which way is taken."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from opsem.reference import patterns
from opsem.reference.patterns import Limit, Nest, axes_in, in_order, new_axis, read, tabulated
from opsem.spec.simplify import minus, op, over, replace
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import Kind, Term

if TYPE_CHECKING:
    from opsem.reference.codegen.folds import Folder


def fold(folder: Folder, nest: Nest) -> str | None:
    limit = patterns.ragged(nest)
    if limit is None:
        return None
    planner, owners, most = folder.planner, in_order(axes_in(limit.bound)), folder.planner.extent(limit.axis)
    given = planner.value(tabulated(owners, limit.bound))

    def lengths() -> str:
        return planner.let(f"lengths_within({given}, {most})")

    def together() -> str:
        laid_out = partial(_laid_out, folder, nest, limit, lengths())
        return planner.either(f"are_even({lengths()}, {most})", partial(folder.padded, nest), laid_out)

    def any_way() -> str:
        return planner.either(f"are_long({lengths()})", partial(_one_by_one, folder, nest, limit, lengths()), together)

    if len(owners) > 1:
        return together()
    if not _is_of_position(nest, limit):
        return any_way()
    return planner.either(f"are_end_to_end({given}, {most})", partial(_in_place, folder, nest, limit, given), any_way)


def _by_position(nest: Nest, limit: Limit, position: Term) -> Nest:
    """With an axis that runs through all segments, end to end, in place of that of the limit."""
    (owner,) = axes_in(limit.bound)
    start = over(Kind.SUM, owner, lambda earlier: replace(limit.bound, {owner: earlier}))
    return nest.without(limit.guard).changed({limit.axis: minus(position, start)}, [position])


def _is_of_position(nest: Nest, limit: Limit) -> bool:
    """Whether each entry depends on its segment only through its position among all entries."""
    flat = _by_position(nest, limit, new_axis(limit.axis.payload.extent, nest.grid))
    return axes_in(limit.bound).isdisjoint(flat.grid)


def _in_place(folder: Folder, nest: Nest, limit: Limit, lengths: str) -> str:
    planner, (owner,) = folder.planner, axes_in(limit.bound)
    position = new_axis(planner.symbol(planner.let(f"scalar({lengths}.sum())"), INT), nest.grid)
    entries = folder.value(_by_position(nest, limit, position).without(position))
    places = f"{planner.position(position)}, {planner.position(owner)}"
    return f"by_segment({folder.monoid}, {entries}, {lengths}, {places}, N)"


def _one_by_one(folder: Folder, nest: Nest, limit: Limit, lengths: str) -> str:
    """A loop over the segments, in which each is a view."""
    planner, (owner,) = folder.planner, axes_in(limit.bound)
    segment, length = planner.symbol(planner.name(), INT), planner.symbol(planner.name(), INT)
    step = new_axis(length, nest.grid - {limit.axis})
    rest = planner.with_tables(nest.without(limit.guard), owner)
    planner.hoist([rest.body, *rest.guards], [owner, limit.axis])
    piece, values = rest.changed({owner: segment, limit.axis: step}, [step]), planner.variable("[]")
    with planner.block(f"for {segment.payload}, {length.payload} in enumerate({lengths}.tolist())", object()):
        planner.write(f"{values}.append({folder.unless_empty(piece)})")
    stacked = f"stacked({values}, {planner.position(owner)}, N)"
    return folder.over([owner], stacked) if owner in nest.axes else stacked


def _laid_out(folder: Folder, nest: Nest, limit: Limit, lengths: str) -> str:
    """The points of all segments along one axis, and scattered back to their owners."""
    planner, owners = folder.planner, in_order(axes_in(limit.bound))
    points = planner.let(f"laid_out({lengths})")
    point = new_axis(planner.symbol(planner.let(f"{points}[0]"), INT), nest.grid)
    values = {
        axis: read(planner.symbol(planner.let(f"{points}[{k}]"), tensor_of(INT)), [point])
        for k, axis in enumerate([*owners, limit.axis], 1)
    }
    owned = [op(Kind.EQ, values[owner], owner) for owner in owners if owner not in nest.axes]
    flat = planner.with_tables(nest.without(limit.guard), *owners).changed(values, [point], owned)

    def folded() -> str:
        found = patterns.search(flat) if owned else None
        return (found and found.cut and folder.search(flat)) or (owned and folder.scatter(flat)) or folder.value(flat)

    return planner.unless_empty([point], folder.neutral, folded)
