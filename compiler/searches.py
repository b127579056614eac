"""A count of the keys below or above a value, as a binary search in the calls that find the keys sorted."""

from functools import reduce
from typing import NamedTuple

from opsem.compiler.builder import Builder
from opsem.compiler.shorthands import (
    add,
    at_most,
    axes_of,
    both,
    either,
    extent,
    least,
    less,
    negated,
    resized,
    volume,
    where,
    without,
)
from opsem.compiler.steps import STATE, Axes, Loop, Mode
from opsem.reference.patterns import Nest, axes_in, ceiling, new_axis, read, slack
from opsem.spec.simplify import minus, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, variable

LEAST_KEYS, LEAST_QUERIES = 24, 4
"""A scan is as quick on a shorter row of keys, or if each row serves fewer queries."""


class Bisection(NamedTuple):
    """If the first `length` keys along the axis ascend, the test holds for some at their start, or else their end."""

    axis: Term
    length: Term
    key: Term
    test: Term
    is_at_start: bool


def bisection(builder: Builder, nest: Nest) -> Bisection | None:
    """For a count under one comparison and any upper limits, in which several queries meet the same keys."""
    if nest.kind is not Kind.SUM or nest.body is not ONE or len(nest.axes) != 1 or builder.is_nested:
        return None
    (axis,), limits, tests = nest.axes, [], []
    for guard in filter(nest.is_inner, nest.guards):
        if (gap := slack(guard)) and not nest.is_inner(limit := add(gap, axis, ONE)):
            limits.append(limit)
        else:
            tests.append(guard)
    if len(tests) != 1:
        return None
    (test,), is_negated = tests, tests[0].kind is Kind.NOT
    comparison = test.args[0] if is_negated else test
    if comparison.kind not in (Kind.LT, Kind.LE) or all(map(nest.is_inner, comparison.args)):
        return None
    key, query = sorted(comparison.args, key=nest.is_inner, reverse=True)
    if axes_in(query) <= axes_in(key, *limits):
        return None
    length = reduce(least, map(builder.value, limits), builder.length(axis))
    return Bisection(axis, length, builder.value(key), builder.value(test), (key is comparison.args[0]) != is_negated)


def is_sorted(builder: Builder, found: Bisection, kept: Axes) -> Term:
    """A static predicate: the keys ascend, none is NaN, and a search is quicker than a scan."""
    rows, size = without(axes_of(found.key, found.length), [found.axis]), builder.length(found.axis)
    queries = builder.size(volume(without(kept, rows)))
    pays = both(at_most(const(LEAST_KEYS), size), at_most(const(LEAST_QUERIES), queries))
    pair = resized(found.axis, where(pays, minus(size, ONE), ZERO))
    this, following = (replace(found.key, {found.axis: point}) for point in (pair, add(pair, ONE)))
    ascends = either(at_most(found.length, add(pair, ONE)), at_most(this, following))

    def compute() -> Term:
        falls, axes = builder.buffer(map(extent, rows)), (*rows, pair)
        stop = (pair, found.length) if axes_in(found.length) else None
        builder.loop(Loop(Mode.FOLD, axes, ONE, falls, rows, Kind.MAX, (pair,), negated(ascends), stop=stop))
        return both(pays, less(builder.size(ceiling(read(falls, rows))), ONE))

    return builder.remembered(("sorted", ascends), compute)


def search(builder: Builder, found: Bisection, target: Term, index: Axes, is_used: Term = TRUE) -> None:
    """From counts of 0, each turn adds a power of 2 if the test holds that far. None runs unless it `is_used`."""
    powers = builder.powers(where(is_used, builder.length(found.axis), ZERO))
    turn, count = new_axis(builder.shape_of(powers)[0], index), variable(STATE, INT)
    more = add(count, read(powers, [turn]))
    point = minus(more, ONE) if found.is_at_start else minus(found.length, more)
    holds = both(at_most(more, found.length), replace(found.test, {found.axis: point}))
    following, axes = where(holds, more, count), (*index, turn)
    builder.loop(Loop(Mode.FOLD, axes, following, target, index, Kind.RECURSE, (turn,), TRUE, count, True))
