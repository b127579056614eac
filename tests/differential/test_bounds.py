"""The bound as a term, against the formulas of docs/rounding.md."""

import functools

import numpy as np
import own_operators as own
import pytest
import rounding_rules

import opsem
from opsem import ops
from opsem.differential.cases import Case
from opsem.differential.dtypes import dtype_named
from opsem.differential.judging.expectation import Expectation
from opsem.spec import Row, Tensor, operator, sum_over, tensor

U = 2.0**-24


def bound_of(op, *args, precision="standard"):
    case = Case(op, dict(zip([p.name for p in op.parameters], args, strict=False)))
    with np.errstate(all="ignore"):
        return Expectation(case, precision).bounds(precision)[1][0]


@pytest.mark.parametrize("name", [name for name in vars(rounding_rules) if name.endswith(("_rule", "_multiply"))])
def test_each_rule_is_proved_over_the_reals(name):
    assert opsem.prove(getattr(rounding_rules, name)).status == "proved"


def test_a_weight_is_bounded_however_large_its_logit():
    assert (bound_of(ops.tempered_softmax, np.float16([3e4, 2.9e4]), 0.7, 0) <= 1.26).all()


def test_large_logits_and_flat_rows_keep_a_finite_bound_in_half_precision():
    logits = np.array([400, 200], dtype_named("bfloat16"))
    assert bound_of(ops.softmax, logits, 0)[1] < 1e-30 and bound_of(ops.logsumexp, logits, 0) < 20
    assert (bound_of(ops.layer_norm, np.float16([900] * 5), *np.ones((2, 5), np.float16), 0.5) < 10).all()


def test_a_sum_gets_one_rounding_for_each_term():
    x = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    assert bound_of(ops.sum_axis, x, 0) == pytest.approx(1000 * U * np.abs(x).sum(), rel=0.01)


def test_a_product_gets_one_rounding():
    assert bound_of(ops.mul, np.float32([0.1]), np.float32([30.5])) == pytest.approx(3.05 * U, rel=0.01)


def test_whole_numbers_are_exact_until_they_outgrow_the_format():
    assert bound_of(ops.sum_axis, np.ones(70_000, np.float32), 0) == 0
    assert bound_of(ops.sum_axis, np.full(3, 2**23, np.float32), 0) > 0
    assert bound_of(ops.sum_axis, np.ones(70_000, np.float16) / np.float16(-1), 0) < 35


def test_a_scatter_counts_only_the_terms_that_land():
    rows = np.array([0] + [1] * 999)
    found = bound_of(ops.gather_rows_grad, np.full(1000, 0.1, np.float32), np.zeros(3, np.float32), rows)
    assert found[0] < 0.3 * U and found[1] > 90_000 * U and found[2] == 0


def test_an_overflow_that_depends_on_the_order_is_undecided():
    assert np.isnan(bound_of(ops.sum_axis, np.float32([3e38, 3e38, -3e38]), 0))


def test_a_masked_logit_is_decided():
    found = bound_of(ops.softmax, np.float32([-np.inf, 0.5, 1.5]), 0)
    assert found[0] < 1e-36 and (found[1:] < 40 * U).all()


def test_a_rounded_comparison_is_undecided_only_near_its_threshold():
    found = bound_of(own.quantised, np.float32([0.3, 0.35]), 0.1)
    assert np.isnan(found[0]) and found[1] == 0


def test_each_precision_moves_the_bound_as_it_claims():
    w, x = np.full((1, 64), 0.3, np.float32), np.full(64, 0.7, np.float32)
    found = [bound_of(ops.mv, w, x, precision=name)[0] for name in ("float64", "standard", "tf32", "float16")]
    assert found == sorted(set(found))


def test_a_row_that_is_not_whole_makes_no_exact_probe():
    @operator
    def weighed(x: Tensor, weights: Row) -> Tensor:
        return tensor(x.shape, lambda i: sum_over(weights.len, lambda k: weights[k] * x[i]))

    def is_probe(*weights):
        return Expectation(Case(weighed, {"x": np.float32([3]), "weights": weights})).is_probe

    assert is_probe(2.0, 7.0)
    assert not is_probe(0.3, 7.0)


def test_a_chain_of_doublings_has_a_bound():
    @operator
    def doubled(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: functools.reduce(lambda value, _: value + value, range(60), x[i]))

    assert 0 < bound_of(doubled, np.float32([1.5])) < 2.0**60 * 1000 * U
