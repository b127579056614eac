"""The lines for a recursion: one loop over its steps, with the state a tensor along the axes that it depends on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opsem.spec.patterns import axes_in, ceiling, in_order, new_axis, read, tabulated
from opsem.spec.simplify import at, build, call, length, op, sequence
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import ZERO, Kind, Term

if TYPE_CHECKING:
    from opsem.reference.rules import Planner


def final_state(planner: Planner, term: Term) -> Term:
    """Write the loop, and give its result as a read of the tensors that it leaves."""
    count, start, step = term.args
    # If only the count moves along some axis, one run passes through every wanted state.
    is_scan = start.sort.is_scalar and bool(axes_in(count) - axes_in(start, step))
    axes = in_order(axes_in(start, step) if is_scan else axes_in(term))
    planner.hoist([step])
    first = _tables(start, axes)
    names = [planner.variable(planner.value(table)) for table in first]
    held = [planner.symbol(name, table.sort) for name, table in zip(names, first, strict=True)]
    if start.sort.is_scalar:
        state = read(held[0], axes)
    else:
        state = sequence(read(held[1], axes), lambda k: read(held[0], [*axes, k]))
    history = planner.variable(f"[{names[0]}]") if is_scan else None
    number = planner.symbol(planner.name(), INT)
    following = call(step, number, state)
    if axes_in(count) and not is_scan:
        following = op(Kind.WHERE, op(Kind.LT, number, count), following, state)
    with planner.block(f"for {number.payload} in range({planner.value(ceiling(count))})", object()):
        new = planner.values(_tables(following, axes))
        if history:
            planner.write(f"{history}.append({new[0]})")
        elif step.variables[0] not in step.body.free:
            unchanged = " and ".join(f"same_bits({a}, {b})" for a, b in zip(names, new, strict=True))
            planner.write(f"if {unchanged}: break")
        planner.write(f"{', '.join(names)} = {', '.join(new)}")
    if history:
        states = planner.symbol(planner.let(f"np.array({history})"), tensor_of(start.sort))
        return read(states, [build(Kind.MATH, INT, (count, ZERO), "maximum"), *axes])
    return state


def _tables(state: Term, axes: list[Term]) -> list[Term]:
    """A scalar along the axes, or else a sequence's entries and its length."""
    if state.sort.is_scalar:
        return [tabulated(axes, state)]
    position = new_axis(ceiling(length(state)), axes)
    return [tabulated([*axes, position], at(state, position)), tabulated(axes, length(state))]
