"""A printed formula, read by Python's rules, means what its term does."""

import random
from fractions import Fraction

import pytest

from opsem.proofs.core.exact import Undefined, exact
from opsem.spec import Expr, Int, count, definition, exists, for_all, implies, maximum, minimum, sum_over, tensor, where
from opsem.spec.display.printing import equations, formula
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INDEX, INT, REAL, tensor_of
from opsem.spec.terms import const, variable

a, b, c, n = (Expr(variable(name, INT)) for name in "abcn")
u, v, w = (Expr(variable(name, REAL)) for name in "uvw")
s, x = Expr(variable("s", INDEX)), Expr(variable("x", tensor_of(REAL)))

NUMBERS = [
    lambda p, q: p + q,
    lambda p, q: p - q,
    lambda p, q: p * q,
    lambda p, q: -p,
    lambda p, q: p**2,
    lambda p, q: -1 * p,
    lambda p, q: p // q,
    lambda p, q: p % q,
    maximum,
    minimum,
]
COMPARISONS = [Expr.__lt__, Expr.__le__, Expr.__eq__, Expr.__ne__, Expr.__gt__]
CONNECTIVES = [Expr.__and__, Expr.__or__, Expr.__eq__, lambda p, q: ~p, lambda p, q: ~(p & q)]


def number(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice([a, b, c, Expr(const(rng.randint(-3, 3)))])
    if rng.random() < 0.1:
        return where(truth(rng, depth - 1), number(rng, depth - 1), number(rng, depth - 1))
    return rng.choice(NUMBERS)(number(rng, depth - 1), number(rng, depth - 1))


def truth(rng, depth):
    if not depth or rng.random() < 0.4:
        low, middle, high = (number(rng, max(depth - 1, 0)) for _ in range(3))
        return (low <= middle) & (middle < high) if rng.random() < 0.3 else rng.choice(COMPARISONS)(low, high)
    return rng.choice(CONNECTIVES)(truth(rng, depth - 1), truth(rng, depth - 1))


def test_brackets_are_right():
    rng, compared = random.Random(0), 0
    words = {"where": lambda test, p, q: p if test else q, "maximum": max, "minimum": min}
    for _ in range(600):
        written = rng.choice([number, truth])(rng, 4).term
        for term in (written, simplify(written)):
            text = formula(term)
            for _ in range(0 if "⇒" in text else 3):
                values = {symbol.term: rng.choice([-7, -3, -2, 2, 3, 5, 11]) for symbol in (a, b, c)}
                try:
                    expected = exact(term, values)
                    found = eval(text, {**words, **{symbol.payload: value for symbol, value in values.items()}})
                except Undefined, ZeroDivisionError:
                    continue
                assert found == expected, text
                compared += 1
    assert compared > 1500


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (u + (v + w), "u + (v + w)"),
        (-u + v, "-u + v"),
        (u / (v * w), "u / (v * w)"),
        (u * (v / w), "u * (v / w)"),
        (u * Fraction(1, 3), "u * (1 / 3)"),
        ((a // b) / u, "a // b / u"),
        (u * (a // b), "u * (a // b)"),
        (u + -0.0, "u + -0.0"),
        ((-u) ** 2, "(-u) ** 2"),
        ((2**n) ** a, "(2 ** n) ** a"),
        (sum_over(n, lambda k: k) + 1, "(Σ(k < n) k) + 1"),
        (sum_over(n, lambda k: k + 1), "Σ(k < n) k + 1"),
        (count(n, lambda k: (k < a) | (k == b)), "Σ(k < n if (k < a or k == b)) 1"),
        (sum_over(n, lambda k: where(k < a, 0, k)), "Σ(k < n) where(k < a, 0, k)"),
        (sum_over(n, lambda k: sum_over(k, lambda m: k - m)), "Σ(k < n) Σ(m < k) k - m"),
        (for_all(n, lambda k: k < a) & (a < b), "(∀(k < n) k < a) and a < b"),
        (~exists(n, lambda k: k < a), "not (∃(k < n) k < a)"),
        (implies(implies(a < b, b < c), a < c), "(a < b ⇒ b < c) ⇒ a < c"),
        (implies(a < b, b < c) | (a < c), "(a < b ⇒ b < c) or a < c"),
        ((0 <= a) & (a < n), "0 <= a < n"),
        (s[-1] + s[:-2][0], "s[-1] + s[:-2][0]"),
        (s[Expr(const(-1))], "s[0 - 1]"),
        (x[()], "x[()]"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_spelling(value, text):
    assert formula(value.term) == text


def test_a_negative_coefficient_is_a_minus_sign():
    assert formula(simplify((-a).term)) == "-a"
    assert formula(simplify((3 - a).term)) == "3 - a"
    assert formula(simplify((b - 2 * a).term)) == "b - 2 * a"


def test_the_results_of_one_call_passed_on_whole():
    @definition
    def swap(p: Int, q: Int):
        return q, p

    @definition
    def both_ways(p: Int, q: Int):
        first, second = swap(p, q)
        return swap(first, second)[0], swap(second, first)[0]

    texts = [formula(result) for result in both_ways.trace().results]
    assert texts == ["swap(*swap(p, q))[0]", "swap(swap(p, q)[1], swap(p, q)[0])[0]"]


def test_a_bound_name_never_hides_another():
    k = Expr(variable("k", INT))
    assert formula(sum_over(n, lambda other: other * k).term) == "Σ(m < n) m * k"
    assert equations("out", tensor(s, lambda i: x[i]).term, taken=["i"]) == ["out.shape = s", "out[j] = x[j]"]
