"""The bound of a recursion, which is carried along with its state."""

from collections.abc import Callable

from opsem.spec.simplify import at, call, length, op, replace, sequence
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import ONE, ZERO, Kind, Term, bind, const, node, variable


def with_errors(term: Term, error_of: Callable[[Term], Term], carried: dict[Term, Term]) -> Term:
    """The same recursion on a state that holds each number and then its error.

    `carried` is where `error_of` looks up the error of a state.
    """
    count, start, step = term.args
    two = const(2)

    def pairs(state: Term) -> Term:
        if state.sort is REAL:
            return node(Kind.LIST, state, error_of(state))

        def element(p: Term) -> Term:
            value = at(state, op(Kind.FLOORDIV, p, two))
            return op(Kind.WHERE, op(Kind.EQ, op(Kind.MOD, p, two), ZERO), value, error_of(value))

        return sequence(op(Kind.MUL, two, length(state)), element)

    def half(state: Term, which: Term) -> Term:
        if start.sort is REAL:
            return at(state, which)
        return sequence(op(Kind.FLOORDIV, length(state), two), lambda p: at(state, op(Kind.ADD, p, p, which)))

    first = pairs(start)
    k, both = variable("k", INT), variable("state", first.sort)
    value, error = variable("value", start.sort), variable("error", start.sort)
    carried[value] = error
    following = replace(pairs(call(step, k, value)), {value: half(both, ZERO), error: half(both, ONE)})
    return node(Kind.RECURSE, count, first, bind([k, both], following))
