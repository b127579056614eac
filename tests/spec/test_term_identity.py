"""Equal terms are one object, different terms never are, and no binder captures."""

import itertools
import math

from opsem.proofs.core.exact import exact
from opsem.spec import Expr, Int, definition, sum_over
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT
from opsem.spec.terms import const, substitute, variable


def test_literals_are_keyed_by_sort_and_bits():
    literals = [0, False, 0.0, -0.0, 1, True, 1.0, math.nan, math.inf, 2**53, 2**53 + 1]
    assert len({const(value) for value in literals}) == len(literals)
    assert all(const(value) is const(value) for value in literals)
    assert const(float("nan")) is const(math.nan)
    assert math.copysign(1, const(-0.0).payload) == -1


def test_the_names_of_bound_variables_do_not_matter():
    n = Expr(variable("n", INT))
    assert sum_over(n, lambda k: k * n).term is sum_over(n, lambda other: other * n).term
    first = sum_over(n, lambda a: sum_over(n, lambda b: a - b))
    assert first.term is not sum_over(n, lambda a: sum_over(n, lambda b: b - a)).term


def test_variables_of_one_name_are_distinct():
    a, b = variable("k", INT), variable("k", INT)
    assert exact((Expr(a) - Expr(b)).term, {a: 5, b: 3}) == 2


def test_substitution_does_not_capture():
    n, m = variable("n", INT), variable("m", INT)
    inner = sum_over(Expr(n), lambda k: 10 * k + Expr(m))
    outer = sum_over(Expr(n), lambda j: Expr(substitute(inner.term, {m: j.term})) * j)
    assert exact(outer.term, {n: 4}) == sum((10 * k + j) * j for j, k in itertools.product(range(4), repeat=2))


def test_a_helper_under_a_binder_does_not_capture():
    @definition
    def below(n: Int, weight: Int) -> Int:
        return sum_over(n, lambda k: k * k + weight)

    @definition
    def nested(n: Int) -> Int:
        return sum_over(n, lambda k: below(k, sum_over(n, lambda m: below(m, k))))

    def below_in_python(n, weight):
        return sum(k * k + weight for k in range(n))

    trace = nested.trace()
    expected = sum(below_in_python(k, sum(below_in_python(m, k) for m in range(5))) for k in range(5))
    for term in (trace.results[0], simplify(trace.results[0])):
        assert exact(term, {trace.variables[0]: 5}) == expected
