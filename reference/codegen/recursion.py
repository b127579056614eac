"""The lines for a recursion: one loop over its steps, with the state a tensor along the axes that it depends on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from opsem.reference.patterns import axes_in, ceiling, extremum, in_order, new_axis, read, tabulated, visited_recursion
from opsem.reference.quantifiers import hastened
from opsem.spec.simplify import at, build, call, length, op, replace, rewrite, sequence
from opsem.spec.sorts import INT, REAL, tensor_of
from opsem.spec.terms import ZERO, Kind, Term, bind, subterms, variable

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner


def final_state(planner: Planner, term: Term) -> Term:
    """Write the loop, and give its result as a read of the tensors that it leaves."""
    count, start, step = term.args
    if start.sort.parts or not axes_in(count) - axes_in(start, step):
        return _loop(planner, term, ceiling(count))
    # Only the count moves along some axis, so one run passes through every wanted state.
    axes, history = in_order(axes_in(start, step)), planner.variable("[]")

    def keep(state: Term) -> None:
        planner.write(f"{history}.append({planner.value(tabulated(axes, state))})")

    last = op(Kind.RECURSE, ceiling(count), start, step)
    keep(start if last is start else _loop(planner, last, last.args[0], lambda _, state: keep(state), settles=False))
    states = planner.symbol(planner.let(f"np.array({history})"), tensor_of(start.sort))
    return read(states, [extremum("maximum", count, ZERO), *axes])


def lengths(term: Term) -> Term | None:
    """The length of a recursion's sequence as a recursion of its own, if the entries do not decide it."""
    count, start, step = term.args
    number, size, entries = variable("k", INT), variable("size", INT), variable("entries", start.sort)
    following = length(call(step, number, sequence(size, lambda k: at(entries, k))))
    if entries in following.free:
        return None
    return op(Kind.RECURSE, count, length(start), bind([number, size], following, build))


def at_every_step(planner: Planner, term: Term) -> str | None:
    """A ∀ about the states of a recursion, checked as they come."""
    found = visited_recursion(term)
    if found is None:
        return None
    point, placeholder = variable("k", INT), variable("state", found.sort)
    claim, states = call(term.args[1], point), op(Kind.RECURSE, point, *found.args[1:])
    sizes = lengths(states) if states.sort.parts else None
    if sizes and states not in subterms([shorter := rewrite(claim, {length(states): sizes})]):
        claim, states, placeholder = shorter, sizes, variable("state", INT)
    claim = rewrite(claim, {states: placeholder})
    settles = point not in claim.free
    claim = op(Kind.OR, op(Kind.LE, term.args[0], point), claim)
    planner.hoist([claim], [point, placeholder])
    result = planner.variable("True")

    def check(number: Term, state: Term) -> None:
        holds = planner.value(hastened(replace(claim, {point: number, placeholder: state})))
        planner.write(f"{result} = {result} & {holds}")

    _loop(planner, states, ceiling(term.args[0]), check, settles)
    return result


def _loop(
    planner: Planner, term: Term, most: Term, visit: Callable[[Term, Term], None] | None = None, settles: bool = True
) -> Term:
    """Take up to `most` steps, each after a visit. One that `settles` ends at a state that stays as it is."""
    count, start, step = term.args
    axes = in_order(axes_in(term))
    planner.hoist([step])
    first = _tables(start, axes)
    names = [planner.variable(planner.value(table)) for table in first]
    held = [planner.symbol(name, table.sort) for name, table in zip(names, first, strict=True)]
    state = read(held[0], axes) if held[0].sort.parts else held[0]
    if start.sort.parts:
        state = sequence(state, lambda k: read(held[1], [*axes, k]))
    number = planner.symbol(planner.name(), INT)
    following = call(step, number, state)
    if axes_in(count):
        following = op(Kind.WHERE, op(Kind.LT, number, count), following, state)
    with planner.block(f"for {number.payload} in range({planner.value(most)})", object()):
        if visit:
            visit(number, state)
        new = planner.values(_tables(following, axes))
        if settles and step.variables[0] not in step.body.free:
            unchanged = " and ".join(f"same_bits({a}, {b})" for a, b in zip(names, new, strict=True))
            planner.write(f"if {unchanged}: break")
        planner.write(f"{', '.join(names)} = {', '.join(new)}")
    return state


def _tables(state: Term, axes: list[Term]) -> list[Term]:
    """A scalar along the axes, or else a sequence's length and its entries."""
    if state.sort.is_scalar:
        return [tabulated(axes, state) if axes or state.sort is REAL else state]
    position = new_axis(ceiling(length(state)), axes)
    return [*_tables(length(state), axes), tabulated([*axes, position], at(state, position))]
