"""A recursion is one loop over its steps. Its state is a tensor along the axes that it depends on."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opsem.reference.axes import axes_in, in_order, new_axis, read, tabulated
from opsem.reference.interpreter.scope import Scope, planned
from opsem.reference.patterns import visited_recursion
from opsem.reference.quantifiers import hastened
from opsem.reference.ranges import ceiling
from opsem.reference.runtime.numbers import integers, native
from opsem.reference.runtime.tensors import gather, same_bits
from opsem.spec.simplify import at, build, call, length, op, replace, rewrite, sequence
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term, bind, subterms, variable


class _Iteration(NamedTuple):
    axes: list[Term]
    number: Term
    """The variable for the step's number."""
    held: list[Term]
    """The variables that hold the state: a scalar, or a sequence's length and its items."""
    state: Term
    first: list[Term]
    following: list[Term]
    may_settle: bool
    """Whether a state that one step leaves as it is stays so."""


@planned
def _iteration(count: Term, start: Term, step: Term) -> _Iteration:
    axes, number = in_order(axes_in(count, start, step)), variable("step", INT)
    first = _tables(start, axes)
    held = [variable("state", table.sort) for table in first]
    state = read(held[0], axes) if held[0].sort.parts else held[0]
    if start.sort.parts:
        state = sequence(state, lambda k: read(held[1], [*axes, k]))
    following = call(step, number, state)
    if axes_in(count):
        following = op(Kind.WHERE, op(Kind.LT, number, count), following, state)
    return _Iteration(
        axes, number, held, state, first, _tables(following, axes), step.variables[0] not in step.body.free
    )


def _tables(state: Term, axes: list[Term]) -> list[Term]:
    if state.sort.is_scalar:
        return [tabulated(axes, state) if axes or state.sort is REAL else state]
    position = new_axis(ceiling(length(state)), axes)
    return [*_tables(length(state), axes), tabulated([*axes, position], at(state, position))]


def _states(scope: Scope, loop: _Iteration, steps: int, stops_early: bool = True) -> Iterator[Scope]:
    """A scope for the start, and one for the state after each step."""
    held = scope.each(loop.first)
    for number in range(max(steps, 0) + 1):
        turn = scope.inner({loop.number: number, **dict(zip(loop.held, held, strict=True))})
        yield turn
        if number < steps:
            previous, held = held, turn.each(loop.following)
            if stops_early and loop.may_settle and all(map(same_bits, previous, held, strict=True)):
                return


def final_state(scope: Scope, term: Term) -> Any:
    """A scalar on the grid, or else the scope in which a sequence's variables hold their last values."""
    count, start, step = term.args
    steps = scope[ceiling(count)]
    if start.sort.is_scalar and axes_in(count) - axes_in(start, step):
        # Only the count moves along some axis, so one run passes through every wanted state.
        loop = _iteration(ceiling(count), start, step)
        history = [turn[loop.held[0]] for turn in _states(scope, loop, steps, stops_early=False)]
        states = integers(history) if start.sort is INT else np.array(history)
        found = gather(states, scope.each([count, *loop.axes]))
        return found if start.sort is REAL else native(found)
    loop = _iteration(*term.args)
    (last,) = deque(_states(scope, loop, steps), maxlen=1)
    return last[loop.state] if start.sort.is_scalar else (loop, last)


def item(scope: Scope, term: Term, position: Any) -> Any:
    loop, last = scope[term]
    return gather(last[loop.held[1]], [*scope.each(loop.axes), position])


def final_length(scope: Scope, term: Term) -> Any:
    if sizes := _lengths(term):
        return scope[sizes]
    loop, last = scope[term]
    return last[length(loop.state)]


@planned
def _lengths(term: Term) -> Term | None:
    """The length of a recursion's sequence as a recursion of its own, if the items do not decide it."""
    count, start, step = term.args
    number, size, items = variable("k", INT), variable("size", INT), variable("items", start.sort)
    following = length(call(step, number, sequence(size, lambda k: at(items, k))))
    if items in following.free:
        return None
    return op(Kind.RECURSE, count, length(start), bind([number, size], following, build))


@planned
def invariant(term: Term) -> tuple[_Iteration, Term, bool] | None:
    """For a ∀ about the states of a recursion: the loop, the claim in each turn, and whether it names the step."""
    found = visited_recursion(term)
    if found is None:
        return None
    point, placeholder = variable("k", INT), variable("state", found.sort)
    claim, states = call(term.args[1], point), op(Kind.RECURSE, point, *found.args[1:])
    sizes = _lengths(states) if states.sort.parts else None
    if sizes:
        shorter = rewrite(claim, {length(states): sizes})
        if states not in subterms([shorter]):
            claim, states, placeholder = shorter, sizes, variable("state", INT)
    claim, loop = rewrite(claim, {states: placeholder}), _iteration(*states.args)
    in_range = op(Kind.OR, op(Kind.LE, term.args[0], point), claim)
    return loop, hastened(replace(in_range, {point: loop.number, placeholder: loop.state})), point in claim.free


def at_every_step(scope: Scope, term: Term, loop: _Iteration, claim: Term, names_the_step: bool) -> Any:
    holds = True
    for turn in _states(scope, loop, scope[ceiling(term.args[0])] - 1, stops_early=not names_the_step):
        holds = holds & turn[claim]
    return native(holds)
