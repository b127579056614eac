"""What the tester asks of Z3 when sizes do not solve directly."""

import math

from opsem.differential.generating.smt import nearest
from opsem.spec.simplify import op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, const, variable

m, n, rate = variable("m", INT), variable("n", INT), variable("rate", REAL)


def test_the_first_preference_is_the_last_to_give_way():
    product = op(Kind.EQ, op(Kind.MUL, m, n), const(36))
    assert nearest([product], {m: 4, n: 5}) == {m: 4, n: 9}
    assert nearest([product], {m: 5, n: 3}) == {m: 12, n: 3}


def test_division_rounds_down_and_a_real_may_be_compared_with_infinity():
    constraints = [op(Kind.EQ, op(Kind.MOD, m, const(-4)), const(-1)), op(Kind.LT, rate, const(math.inf))]
    found = nearest(constraints, {m: 4, rate: math.inf})
    assert found[m] % -4 == -1 and math.isfinite(found[rate])


def test_no_sizes_at_all():
    assert nearest([op(Kind.LT, m, n), op(Kind.LT, n, m)], {m: 1, n: 1}) is False
