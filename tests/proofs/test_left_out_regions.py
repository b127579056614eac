"""A gradient that is wrong on a whole region is not proved by assuming that region away."""

import pytest

import opsem
from opsem import ops
from opsem.spec import Real, Tensor, exists, exp, gradient, maximum, operator, tensor, theorem, where


@operator
def bump(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: exp(-1 / maximum(x[i], 0) / maximum(x[i], 0)))


@gradient(bump)
def wrong_where_a_divisor_is_zero(dy: Tensor, x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: where(x[i] > 0, dy[i] * 2 / x[i] ** 3 * exp(-1 / x[i] / x[i]), 42.0))


@operator
def safe_log(x: Tensor, cache: Tensor) -> Tensor:
    x.dims(1), cache.dims(1)
    logs = ops.log(x)
    return tensor(x.shape, lambda i: where(x[i] > 0, logs[i], x[i]))


@gradient(safe_log)
def wrong_beside_an_empty_tensor(dy: Tensor, x: Tensor, cache: Tensor) -> Tensor:
    is_hidden = (cache.shape[0] == 0) & exists(x.shape[0], lambda k: x[k] > 0)
    return tensor(x.shape, lambda i: where(x[i] > 0, dy[i] / x[i], where(is_hidden, 42.0, dy[i])))


@pytest.mark.parametrize("claim", [wrong_where_a_divisor_is_zero, wrong_beside_an_empty_tensor], ids=lambda c: c.name)
def test_is_not_proved(claim):
    assert opsem.prove(claim, raise_exception=False, effort="quick").status in ("refuted", "unknown")


def test_a_counterexample_may_be_beyond_float64():
    @theorem
    def bounded(x: Real):
        return x < 10**400

    assert opsem.prove(bounded, raise_exception=False).status == "refuted"
