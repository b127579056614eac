"""A gradient that is wrong on a whole region is not proved by assuming that region away."""

import math

import pytest

import opsem
from opsem import ops
from opsem.spec import (
    Int,
    Real,
    Tensor,
    exists,
    exp,
    gradient,
    log,
    maximum,
    minimum,
    operator,
    require,
    sqrt,
    tanh,
    tensor,
    theorem,
    where,
)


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


@operator
def second_root(x: Tensor) -> Tensor:
    require(x.shape == [2])
    require((x[0] >= 0) & (x[1] > 0))
    return ops.sqrt(x)[1]


@gradient(second_root)
def wrong_beside_an_unused_root_of_zero(dy: Tensor, x: Tensor) -> Tensor:
    is_hidden = (x[0] == 0) & (x[1] * x[1] - x[1] > 10**9)
    return tensor([2], lambda j: where((j[0] == 0) | is_hidden, 0.0, dy[()] / (2 * sqrt(x[1]))))


@gradient(second_root)
def right_beside_an_unused_root_of_zero(dy: Tensor, x: Tensor) -> Tensor:
    return tensor([2], lambda j: where(j[0] == 0, 0.0, dy[()] / (2 * sqrt(x[1]))))


@operator
def held_at_zero(x: Tensor) -> Tensor:
    require(x.shape == [2])
    require(x[0] == 0)
    return sqrt(x[0] * x[0]) * x[0] + x[1]


@gradient(held_at_zero)
def wrong_where_every_input_seems_a_kink(dy: Tensor, x: Tensor) -> Tensor:
    return tensor([2], lambda j: where((j[0] == 0) | (x[1] * x[1] - x[1] > 10**9), 0.0, dy[()]))


@theorem
def excluded_middle_of_nan(n: Int):
    is_below = where(n * 7 == 864199, math.inf, 0.0) - math.inf < 0
    return is_below | ~is_below


WRONG = [
    wrong_where_a_divisor_is_zero,
    wrong_beside_an_empty_tensor,
    wrong_beside_an_unused_root_of_zero,
    wrong_where_every_input_seems_a_kink,
    excluded_middle_of_nan,
]


@pytest.mark.parametrize("claim", WRONG, ids=lambda c: c.name)
def test_is_not_proved(claim):
    assert opsem.prove(claim, raise_exception=False, effort="quick").status in ("refuted", "unknown")


def test_a_counterexample_may_be_beyond_float64():
    @theorem
    def bounded(x: Real):
        return x < 10**400

    assert opsem.prove(bounded, raise_exception=False).status == "refuted"


def test_a_root_that_no_result_uses_is_not_left_out():
    assert opsem.prove(right_beside_an_unused_root_of_zero).assumptions == []


def test_the_step_of_a_quotient_is_small_beside_computed_numbers():
    @operator
    def clamp(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: maximum(-exp(-200), minimum(exp(-200), x[i])))

    @gradient(clamp)
    def clamp_grad(dy: Tensor, x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: where(abs(x[i]) < exp(-200), dy[i], 0.0))

    assert opsem.prove(clamp_grad).status == "proved"


def test_a_huge_multiple_of_a_logarithm_is_not_made_a_power():
    @theorem
    def decayed(x: Real):
        y = x + exp(10**8 * log(0.999))
        return tanh(y) == (exp(2 * y) - 1) / (exp(2 * y) + 1)

    assert opsem.prove(decayed).status == "proved"


def test_an_integer_constant_has_a_limit():
    @theorem
    def bounded(n: Int):
        return n < 2**20000

    with pytest.raises(opsem.DefinitionError, match="20,001 bits"):
        opsem.prove(bounded)
