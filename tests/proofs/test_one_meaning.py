"""A term means one thing to the rules and to the tests on numbers, and either alone stops most false claims."""

import math
from collections.abc import Callable
from fractions import Fraction

import pytest

import opsem
from opsem import ops
from opsem.proofs import attempts, deciding
from opsem.proofs.core import adjoint_law, calculus, exact, facts, kinks, obligations, smt, sums
from opsem.proofs.core.domains import Sites
from opsem.proofs.core.numbers import real
from opsem.proofs.core.theorems import Theorem
from opsem.proofs.efforts import EFFORTS
from opsem.spec import (
    Mask,
    Nat,
    Real,
    Row,
    Tensor,
    cast,
    exp,
    finite_or_zero,
    gradient,
    log,
    minimum,
    operator,
    product_over,
    recurse,
    require,
    sqrt,
    sum_over,
    tensor,
    theorem,
    where,
)
from opsem.spec.conditions import Collector
from opsem.spec.simplify import rewrite, simplify
from opsem.spec.sorts import REAL
from opsem.spec.terms import const, variable
from opsem.spec.work import own_budget


@operator
def every_nth(x: Tensor, step: Nat):
    (n,) = x.dims(1)
    require(n / step > 0.5)
    return tensor([n // step], lambda i: x[i[0] * step])


@operator
def wrapped(x: Tensor, period: Nat):
    x.dims(1)
    return tensor(x.shape, lambda i: where(1 / period > 0, x[i[0] % period], 0.0))


@operator
def kept(x: Tensor, keep: Mask):
    require(keep.shape == x.shape)
    return tensor(x.shape, lambda i: finite_or_zero(3 * x[i] - where(keep[i], 0.0, math.inf)))


@gradient(kept)
def kept_grad(dy: Tensor, x: Tensor, keep: Mask):
    return tensor(x.shape, lambda i: where(keep[i], 3 * dy[i], 0.0))


@gradient(kept)
def kept_grad_unmasked(dy: Tensor, x: Tensor, keep: Mask):
    return 3 * dy


@operator
def scaled_by_floor(x: Tensor):
    (n,) = x.dims(1)
    return tensor([n], lambda i: x[i] * cast(recurse(1, x[i], lambda k, least: minimum(least, x[i + k])), "int32"))


@gradient(scaled_by_floor)
def scaled_by_floor_grad_seven(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda _: 7.0)


@operator
def gated_root(x: Tensor, gate: Mask):
    require((gate.shape == x.shape) & (x > 0))
    return tensor(x.shape, lambda i: sqrt(x[i] * where(gate[i], 1.0, 0.0)))


@gradient(gated_root)
def gated_root_grad(dy: Tensor, x: Tensor, gate: Mask):
    return tensor(x.shape, lambda i: where(gate[i], dy[i] / (2 * sqrt(x[i])), 0.0))


@gradient(gated_root)
def gated_root_grad_leaky(dy: Tensor, x: Tensor, gate: Mask):
    return tensor(x.shape, lambda i: where(gate[i], dy[i] / (2 * sqrt(x[i])), dy[i]))


@operator
def guarded_double(x: Tensor):
    return tensor(x.shape, lambda i: where(x[i] * x[i] > 0, 2 * x[i], 0.0))


@gradient(guarded_double)
def guarded_double_grad(dy: Tensor, x: Tensor):
    return 2 * dy


@gradient(guarded_double)
def guarded_double_grad_by_branch(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda i: where(x[i] * x[i] > 0, 2 * dy[i], 0.0))


@operator
def sawtooth(x: Tensor):
    require((x > 1) & (x < 50))
    return tensor(x.shape, lambda i: 2 * x[i] - cast(x[i], "int16"))


@gradient(sawtooth)
def sawtooth_grad(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda i: where(x[i] == cast(x[i], "int16"), -5.0, 2 * dy[i]))


@operator
def stepped(x: Tensor):
    return tensor(x.shape, lambda i: x[i] + where(x[i] > 0, 1.0, where(x[i] < 0, -1.0, 0.0)))


@gradient(stepped)
def stepped_grad(dy: Tensor, x: Tensor):
    """At 0 the quotients from the two sides are equal, and there is no derivative."""
    return dy


@theorem
def scaling_is_exact(a: Real):
    return a * 2**-30 * 2**30 == a


@theorem
def scaling_gains(a: Real):
    require(a > 0)
    return a * 2**-24 * 2**24 > a


@theorem
def tenths_add_up(a: Real):
    return a * 0.1 + a * 0.2 == a * 0.3


@theorem
def product_of_nothing(n: Nat, a: Real):
    return product_over(-n, lambda _: a) == 1


@theorem
def infinity_is_a_bound(a: Real):
    return (a < math.inf) & (exp(a - math.inf) == 0)


@theorem
def infinity_cancels(a: Real):
    return a + math.inf - math.inf == a


@theorem
def shares_add_up(x: Tensor):
    """False of an empty x, whose divisor is never reached."""
    (n,) = x.dims(1)
    require(x > 0)
    return 2 * sum_over(n, lambda k: x[k] / sum_over(n, lambda m: x[m])) == 2


@theorem
def function_of_a_rebuilt_row(f: Callable[[Row], Real], row: Row):
    require(row > 0)
    return f(exp(log(row))) == f(row)


TRUE = [kept_grad, gated_root_grad, sawtooth_grad, scaling_is_exact, tenths_add_up, product_of_nothing]
TRUE += [infinity_is_a_bound, stepped_grad]
FALSE = [every_nth, wrapped, kept_grad_unmasked, scaled_by_floor_grad_seven, gated_root_grad_leaky]
FALSE += [scaling_gains, infinity_cancels, shares_add_up]


def passes_the_rules(claim):
    with own_budget(EFFORTS["quick"]):
        return isinstance(attempts.attempt_anew(claim.trace(), None), Theorem)


@pytest.mark.parametrize("claim", TRUE, ids=lambda claim: claim.name)
def test_a_true_claim_is_proved_and_tested(claim):
    assert opsem.prove(claim).tested >= 1


@pytest.mark.parametrize("claim", FALSE, ids=lambda claim: claim.name)
def test_a_false_claim_is_refuted_and_has_no_proof(claim):
    assert opsem.prove(claim, raise_exception=False).status == "refuted"
    assert not passes_the_rules(claim)


@pytest.mark.parametrize("claim", [guarded_double_grad, function_of_a_rebuilt_row], ids=lambda claim: claim.name)
def test_a_true_claim_is_not_refuted(claim):
    assert opsem.prove(claim, effort="quick", raise_exception=False).status in ("proved", "unknown")


def test_a_point_that_the_law_leaves_out_is_still_tested():
    assert passes_the_rules(guarded_double_grad_by_branch)
    assert opsem.prove(guarded_double_grad_by_branch, raise_exception=False).counterexample["x"].tolist() == 0


def test_a_law_that_leaves_out_every_input_is_not_proved():
    @operator
    def larger_twin(x: Tensor, y: Tensor):
        require(x == y)
        return ops.maximum(x, y)

    @gradient(larger_twin)
    def anything(dy: Tensor, x: Tensor, y: Tensor):
        return 9 * dy, 9 * dy

    proof = opsem.prove(anything, effort="quick", raise_exception=False)
    assert (proof.status, proof.finding) == ("unknown", ["no input was found at which the operator is differentiable"])


def test_the_report_says_what_a_law_leaves_out():
    assert [line.split(":")[0] for line in opsem.prove(sawtooth_grad).assumptions] == ["no kink"]
    assert opsem.prove(kept_grad).assumptions == ["the reals that its results use have values"]
    assert opsem.prove(ops.exp.gradient).assumptions == []


def test_a_float_is_the_simpler_of_its_decimal_and_its_bits():
    assert [real(0.1), real(1e-5), real(1e30)] == [Fraction(1, 10), Fraction(1, 10**5), 10**30]
    assert all(real(2.0**k) == Fraction(2) ** k for k in range(-1074, 1024))
    assert all(real(1 + k * 2**-52) == 1 + Fraction(k, 2**52) for k in range(5_000))
    assert real(1 - 2**-24) == 1 - Fraction(1, 2**24)


def trusts_requirements(patch):
    patch.setattr(obligations, "domain", lambda _: [])
    trusts_guards(patch)


def trusts_guards(patch):
    patch.setattr(obligations, "_whatever_nan_does", lambda claim: claim)


def takes_infinity_for_a_real(patch):
    huge = {const(sign * math.inf): variable("huge", REAL) for sign in (1, -1)}
    patch.setattr(facts, "simplify", lambda *given: rewrite(simplify(*given), huge))


def takes_a_state_for_a_constant(patch):
    patch.setattr(Sites, "_steps", Collector._steps)


def leaves_out_every_root_at_zero(patch):
    patch.setattr(adjoint_law, "roots", lambda terms, inputs, may_stay, **how: kinks.roots(terms, inputs, False, **how))


def reads_the_shortest_spelling(patch, modules=(smt, sums, calculus)):
    for module in modules:
        patch.setattr(module, "real", lambda number: Fraction(repr(number)))


SPOILT_RULES = [
    (trusts_requirements, every_nth),
    (trusts_guards, wrapped),
    (takes_infinity_for_a_real, kept_grad_unmasked),
    (takes_a_state_for_a_constant, scaled_by_floor_grad_seven),
    (leaves_out_every_root_at_zero, gated_root_grad_leaky),
    (reads_the_shortest_spelling, scaling_gains),
]


@pytest.fixture
def patch(monkeypatch):
    """What is proved by spoilt rules is forgotten afterwards."""
    monkeypatch.setattr(attempts, "_outcomes", {})
    return monkeypatch


def status_anew(claim):
    with own_budget(EFFORTS["quick"]):
        return deciding.decide(claim.trace()).verdict.status


@pytest.mark.parametrize(("spoil", "claim"), SPOILT_RULES, ids=[spoil.__name__ for spoil, _ in SPOILT_RULES])
def test_numbers_catch_what_a_spoilt_rule_proves(spoil, claim, patch):
    spoil(patch)
    assert passes_the_rules(claim)
    assert status_anew(claim) == "refuted"


def test_numbers_miss_a_fault_in_what_a_float_means(patch):
    """Both readings take that from `real`, which is why it has a test of its own."""
    reads_the_shortest_spelling(patch, (smt, sums, calculus, exact))
    patch.setitem(exact._RULES, const(1.0).kind, lambda _, term: exact._constant.__wrapped__(term))
    assert status_anew(scaling_gains) == "proved"


def test_a_float8_saturates_in_proofs_too():
    @theorem
    def stays_large(x: Real):
        require(x > 1000)
        return cast(x, "float8_e4m3fn") > 1000

    assert opsem.prove(stays_large, effort="quick", raise_exception=False).status == "refuted"
