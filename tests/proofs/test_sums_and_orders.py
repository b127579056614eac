"""Inequalities, quotients of sums and recurrences, each settled with no hint."""

import pytest

import opsem
from opsem import ops
from opsem.spec import (
    Claim,
    Indices,
    Int,
    Mask,
    Nat,
    Real,
    Tensor,
    axis_of,
    exp,
    gradient,
    log,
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


def length(x, least=1):
    (n,) = x.dims(1)
    require(n >= least)
    return n


@theorem
def one_shard_is_the_input(keys: Indices, v: Tensor):
    (n,) = keys.dims(1)
    require(v.rank >= 1)
    require(v.shape[0] == n)
    return ops.partition(keys, v, 1)[0] == v


@theorem
def first_causal_row(q: Tensor, k: Tensor, v: Tensor, c: Nat):
    (n, d), (m, e), (p, w) = q.dims(2), k.dims(2), v.dims(2)
    require((d == e) & (m == p) & (m >= 1) & (n >= 1) & (c < w))
    return ops.attention(q, k, v, True)[0, c] == v[0, c]


@theorem
def mean_below_max(x: Tensor, axis: Int):
    a = axis_of(x, axis)
    require(x.shape[a] >= 1)
    return ops.mean_axis(x, axis) <= ops.max_axis(x, axis)


@theorem
def triangle(x: Tensor, axis: Int):
    axis_of(x, axis)
    return abs(ops.sum_axis(x, axis)) <= ops.sum_axis(abs(x), axis)


@theorem
def telescope(x: Tensor):
    (n,) = x.dims(1)
    require(n >= 1)
    return sum_over(n - 1, lambda k: x[k + 1] - x[k]) == x[n - 1] - x[0]


@theorem
def max_exp(x: Tensor, axis: Int):
    a = axis_of(x, axis)
    require(x.shape[a] >= 1)
    return ops.max_axis(ops.exp(x), axis) == ops.exp(ops.max_axis(x, axis))


@theorem
def softmax_grad_sums_to_zero(dy: Tensor, x: Tensor):
    (n,) = x.dims(1)
    require((n >= 1) & (dy.shape == [n]))
    return ops.sum_axis(ops.softmax_grad(dy, x, 0), 0)[()] == 0


@theorem
def logsumexp_concat(x: Tensor, y: Tensor):
    (n,), (m,) = x.dims(1), y.dims(1)
    require((n >= 1) & (m >= 1))
    return ops.logsumexp(ops.concat(x, y, 0), 0)[()] == log(exp(ops.logsumexp(x, 0)[()]) + exp(ops.logsumexp(y, 0)[()]))


@theorem
def sigmoid_monotone(a: Tensor, b: Tensor):
    require(a.shape == b.shape)
    require(a <= b)
    return ops.sigmoid(a) <= ops.sigmoid(b)


@theorem
def product_exp(x: Tensor):
    (n,) = x.dims(1)
    return product_over(n, lambda k: exp(x[k])) == exp(sum_over(n, lambda k: x[k]))


@theorem
def convex_bound(x: Tensor, v: Tensor, top: Real):
    (n,) = x.dims(1)
    require((n >= 1) & (v.shape == [n]))
    require(v <= top)
    return ops.dot(ops.softmax(x, 0), v)[()] <= top


@theorem
def false_mean_above_max(x: Tensor):
    length(x)
    return ops.mean_axis(x, 0) >= ops.max_axis(x, 0)


@theorem
def false_product_doubles(x: Tensor):
    n = length(x, 0)
    return product_over(n, lambda k: 2 * x[k]) == 2 * product_over(n, lambda k: x[k])


@theorem
def false_any_divisor_keeps_order(a: Real, b: Real, d: Real):
    require((d != 0) & (a <= b))
    return a / d <= b / d


@theorem
def split_keys_merge(s1: Tensor, v1: Tensor, s2: Tensor, v2: Tensor):
    n, m = length(s1), length(s2)
    require((v1.shape == [n]) & (v2.shape == [m]))
    first, second = ops.logsumexp(s1, 0)[()], ops.logsumexp(s2, 0)[()]
    o1, o2 = ops.dot(ops.softmax(s1, 0), v1)[()], ops.dot(ops.softmax(s2, 0), v2)[()]
    return ops.dot(ops.softmax(ops.concat(s1, s2, 0), 0), ops.concat(v1, v2, 0))[()] == (
        exp(first) * o1 + exp(second) * o2
    ) / (exp(first) + exp(second))


@theorem
def normalised_sums_to_one(x: Tensor):
    length(x)
    require(x > 0)
    return ops.sum_axis(x / ops.sum_axis(x, 0)[()], 0)[()] == 1


@theorem
def geometric(x: Tensor, r: Real):
    n = length(x, 0)
    return (1 - r) * sum_over(n, lambda k: r**k) == 1 - r**n


@theorem
def moving_average_sign(x: Tensor, d: Real):
    n = length(x, 0)
    require(x >= 0)
    require(d >= 0)
    return recurse(n, 0.0, lambda k, s: d * s + x[k]) >= 0


@theorem
def false_shares_make_one(n: Nat):
    return sum_over(n, lambda k: 1 / n) == 1


@theorem
def false_mean_shifts(x: Tensor, c: Real):
    (n,) = x.dims(1)
    return sum_over(n, lambda k: (x[k] + c) / n) == sum_over(n, lambda k: x[k] / n) + c


@theorem
def false_geometric_mean(n: Nat, u: Real):
    require((n == 0) | (u > 0))
    return exp(sum_over(n, lambda k: log(u) / n)) == u


@theorem
def false_exp_is_negative(n: Nat, a: Real):
    require((n >= 1) & (n <= 1) & (a < 0))
    return exp(sum_over(n - 1, lambda _: log(a))) < 0


CLAIMS = {name: value for name, value in dict(globals()).items() if isinstance(value, Claim)}


@pytest.mark.parametrize("name", CLAIMS)
def test_is_settled(name):
    wanted = "refuted" if name.startswith("false_") else "proved"
    assert opsem.prove(CLAIMS[name], raise_exception=False).status == wanted


def test_a_gradient_that_forgets_an_empty_sum_is_refuted():
    @operator
    def weighted(x: Tensor, n: Nat) -> Tensor:
        return x * sum_over(n, lambda _: 1 / n)

    @gradient(weighted)
    def weighted_grad(dy: Tensor, x: Tensor, n: Nat) -> Tensor:
        return tensor(x.shape, lambda j: dy[j])

    assert opsem.prove(weighted_grad, raise_exception=False).counterexample["n"] == 0


def test_a_root_that_does_not_vary_may_be_zero():
    @operator
    def weighted(x: Tensor, w: Indices, m: Mask) -> Tensor:
        require((w.shape == x.shape) & (m.shape == x.shape) & (0 <= w) & (w <= 1) & (x > 0))
        return tensor(x.shape, lambda i: x[i] * sqrt(w[i]) + sqrt(where(m[i], x[i], 0)))

    derived = weighted.gradient

    @gradient(weighted)
    def unweighted(dy: Tensor, x: Tensor, w: Indices, m: Mask) -> Tensor:
        return tensor(x.shape, lambda j: dy[j] + where(m[j], dy[j] / (2 * sqrt(x[j])), 0))

    assert opsem.prove(derived).status == "proved"
    assert opsem.prove(unweighted, raise_exception=False).status != "proved"
