"""The analysis of integer ranges, against the values that terms really take."""

import itertools
import random

import pytest

from opsem.reference.axes import new_axis, read
from opsem.reference.ranges import Ranges, end, equal_sizes, is_size, possible
from opsem.spec.simplify import at, minus, op, over, replace
from opsem.spec.sorts import INT, REAL, tensor_of
from opsem.spec.terms import ONE, ZERO, Kind, const, variable

x, keys, c = variable("x", tensor_of(REAL)), variable("keys", tensor_of(INT)), variable("c", INT)
rows, columns, count = (at(op(Kind.SHAPE, tensor), const(k)) for tensor, k in [(x, 0), (x, 1), (keys, 0)])


def drawn(draw, leaves, depth):
    if not depth:
        return draw.choice(leaves)
    a, b = drawn(draw, leaves, depth - 1), drawn(draw, leaves, depth - 1)
    scale = draw.choice([c, const(2), const(-3)])
    products = [op(kind, a, scale) for kind in (Kind.MUL, Kind.FLOORDIV, Kind.MOD)]
    return draw.choice([op(Kind.ADD, a, b), minus(a, b), op(Kind.WHERE, op(Kind.LT, a, c), a, b), *products])


@pytest.mark.parametrize("seed", range(20))
def test_the_ends_enclose_every_value(seed):
    i = new_axis(const(4), [])
    j = new_axis(const(3), [i])
    term = drawn(random.Random(seed), [i, j, c, ONE], 3)
    for scale in (const(-2), const(3)):
        points = itertools.product(map(const, range(4)), map(const, range(3)))
        values = [replace(term, {i: a, j: b, c: scale}).payload for a, b in points]
        low, high = (replace(end(term, is_upper), {c: scale}).payload for is_upper in (False, True))
        assert low <= min(values) and max(values) <= high


def test_requirements_decide_guards():
    ranges = Ranges([op(Kind.EQ, count, rows), op(Kind.LE, ZERO, c)])
    i = new_axis(ranges.named(count), [])
    j = new_axis(columns, [i])
    assert ranges.holds(op(Kind.LT, i, rows))
    assert ranges.holds(op(Kind.LE, ZERO, op(Kind.MUL, c, i)))
    assert not Ranges().holds(op(Kind.LE, ZERO, op(Kind.MUL, c, i)))
    assert ranges.pruned(op(Kind.WHERE, op(Kind.LT, i, ZERO), c, j)) is j
    assert ranges.ends(minus(j, i)) == (minus(ONE, rows), minus(columns, ONE))


def test_a_bound_on_entries_needs_both_sides():
    above = over(Kind.ALL, count, lambda k: op(Kind.LE, ZERO, read(keys, [k])))
    below = over(Kind.ALL, count, lambda k: op(Kind.LT, read(keys, [k]), rows))
    assert Ranges([above, below]).bound(read(keys, [c])) is rows
    assert Ranges([below]).bound(read(keys, [c])) is None


def test_a_chain_of_equal_sizes_gets_one_name():
    facts = [op(Kind.EQ, rows, columns), op(Kind.EQ, rows, count), op(Kind.EQ, count, columns)]
    assert equal_sizes(facts, lambda old, new: is_size(old)) == {rows: count, columns: count}


def test_what_naturals_cannot_satisfy():
    assert not possible(op(Kind.EQ, op(Kind.MUL, const(2), c), const(7)))
    assert possible(op(Kind.EQ, op(Kind.MUL, const(2), c), const(8)))
