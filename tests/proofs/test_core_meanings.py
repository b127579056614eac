"""A random term means the same to Z3, SymPy, NumPy and the exact interpreter, before and after it is simplified."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest
import z3
from core_model import Model, TooLarge
from core_terms import inputs, seeds, written

from opsem.proofs.core.calculus import Translation
from opsem.proofs.core.exact import Undecided, exact
from opsem.proofs.core.facts import normal
from opsem.proofs.core.smt import Script, Solver
from opsem.reference.calls import evaluate
from opsem.spec import Expr, operator, where
from opsem.spec.conditions import conditions
from opsem.spec.expr import lift
from opsem.spec.simplify import op, simplify
from opsem.spec.sorts import BOOL, REAL
from opsem.spec.terms import Kind, subterms

WRITERS = {
    "integer": lambda w: w.integer(3),
    "truth": lambda w: w.truth(3),
    "rational": lambda w: w.real(3, smooth=False),
    "smooth": lambda w: w.real(3),
}
ARITHMETIC = {Kind.ADD, Kind.MUL, Kind.NEG, Kind.DIV, Kind.FLOORDIV, Kind.MOD, Kind.MATH, Kind.CAST, Kind.CONST}
INTERPRETED = ARITHMETIC | {Kind.EQ, Kind.LT, Kind.LE, Kind.NOT, Kind.AND, Kind.OR, Kind.WHERE}


def cases(sort, count, each):
    for seed in seeds(count):
        trace = written(seed, WRITERS[sort]).trace()
        for values in inputs(trace, seed, each):
            yield seed, trace.results[0], values


def number(value):
    return value if isinstance(value, int | Fraction) else float(value.mid)


def is_close(a, b):
    return a == b or abs(a - b) <= 1e-9 * (1 + abs(a))


@pytest.mark.parametrize("sort", WRITERS)
def test_a_term_that_meets_its_conditions_has_one_value(sort):
    compared = undefined = 0
    for seed, term, values in cases(sort, 100, 6):
        with contextlib.suppress(TooLarge, Undecided):
            model = Model(values)
            if all(model(simplify(condition.claim)) for condition in conditions(term)):
                value = number(exact(term, values))
                for form in (simplify(term), normal(term)):
                    assert is_close(value, model(form)), seed
                assert is_close(value, number(exact(simplify(term), values))), seed
                compared += 1
            else:
                undefined += 1
    assert compared > 100
    assert undefined > 50


def pinned(term, model):
    return op(Kind.EQ, term, simplify(lift(model(term), term.sort)))


def answer(claims, linear):
    return Solver(Script(claims, linear), 100_000).check()


@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize("sort", ["integer", "truth", "rational"])
def test_z3_allows_the_value_and_no_other(sort, linear):
    forced = 0
    for seed, written_term, values in cases(sort, 50, 2):
        with contextlib.suppress(TooLarge):
            model, term = Model(values), normal(written_term)
            closed = [part for part in subterms([term]) if part.sort.is_scalar and not part.level]
            if any(abs(part) > 2**53 for value in map(model, closed) for part in value.as_integer_ratio()):
                continue
            assert answer([pinned(part, model) for part in closed], linear) != z3.unsat, seed
            leaves = [pinned(part, model) for part in closed if part.kind not in INTERPRETED]
            otherwise = answer([*leaves, op(Kind.NOT, pinned(term, model))], linear)
            # A linear query knows little of products.
            assert otherwise != z3.sat or linear, seed
            forced += otherwise == z3.unsat
    assert forced > 50


@pytest.mark.parametrize("linear", [True, False])
def test_z3_is_told_only_what_is_true_of_the_real_functions(linear):
    checked = 0
    for seed, written_term, values in cases("smooth", 40, 2):
        with contextlib.suppress(TooLarge):
            model, term = Model(values), normal(written_term)
            reals = [part for part in subterms([term]) if part.sort is REAL and not part.level]
            near = [(abs(Expr(part) - float(model(part))) < 1e-6 * (1 + abs(float(model(part))))) for part in reals]
            assert answer([simplify(claim.term) for claim in near], linear) != z3.unsat, seed
            checked += 1
    assert checked > 50


def test_sympy_agrees_wherever_its_needs_are_met():
    compared = 0
    for seed, written_term, values in cases("smooth", 80, 3):
        with contextlib.suppress(TooLarge):
            model, term, translate = Model(values), normal(written_term), Translation()
            expression = translate(term)
            if all(map(model, translate.needs)):
                numbers = {symbol: translate.sympy.Rational(model(part)) for part, symbol in translate.symbols.items()}
                assert is_close(float(model(term)), complex(expression.subs(numbers).evalf(40))), seed
                compared += 1
    assert compared > 100


@pytest.mark.parametrize("sort", ["integer", "truth", "smooth"])
def test_numpy_agrees_wherever_the_term_is_defined(sort):
    def element(writer):
        value = WRITERS[sort](writer)
        return where(value, 1, 0) if value.term.sort is BOOL else value

    compared = 0
    for seed in seeds(40):
        made = written(seed, element, operator)
        (result,) = made.trace().results
        for values in inputs(made.trace(), seed, 3):
            x, s, t, a, b, p = values.values()
            arguments = np.array([float(v) for v in x]).reshape(x.extent), tuple(s), tuple(t), a, b, float(p)
            with contextlib.suppress(TooLarge, Undecided):
                model = Model(values)
                needs = [needed.condition for needed in made.trace().requirements]
                needs += [condition.claim for term in (*needs, result) for condition in conditions(term)]
                if all(model(simplify(claim)) for claim in needs):
                    assert is_close(number(exact(result, values)[()]), evaluate(made, *arguments).item()), seed
                    compared += 1
    assert compared > 20
