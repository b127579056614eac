"""Operators that are not in the catalogue, with derived gradients and with right and wrong written ones."""

from typing import Literal

import pytest

import opsem
from opsem import ops
from opsem.spec import (
    Gradient,
    Index,
    Indices,
    Int,
    Nat,
    Operator,
    Real,
    Shape,
    Tensor,
    Tensors,
    axis_of,
    erf,
    exp,
    for_all,
    gradient,
    join,
    log,
    max_over,
    maximum,
    minimum,
    numel,
    operator,
    pi,
    product_over,
    require,
    sequence,
    setd,
    sin,
    sqrt,
    sum_over,
    tanh,
    tensor,
    where,
)
from opsem.spec.gradients import DerivedGradient


@operator
def cumsum(x: Tensor, axis: Int) -> Tensor:
    a = axis_of(x, axis)
    return tensor(x.shape, lambda i: sum_over(i[a] + 1, lambda k: x[setd(i, a, k)]))


@gradient(cumsum)
def cumsum_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    a = axis_of(x, axis)
    return tensor(x.shape, lambda j: sum_over(x.shape[a] - j[a], lambda k: dy[setd(j, a, j[a] + k)]))


@gradient(cumsum)
def wrong_cumsum_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    return cumsum(dy, axis)


@operator
def repeat(x: Tensor, r: Shape) -> Tensor:
    require(r.len == x.rank)
    return tensor(x.shape * r, lambda i: x[i // r])


@gradient(repeat)
def repeat_grad(dy: Tensor, x: Tensor, r: Shape) -> Tensor:
    return tensor(x.shape, lambda j: sum_over(r, lambda t: dy[j * r + t]))


@gradient(repeat)
def wrong_repeat_grad(dy: Tensor, x: Tensor, r: Shape) -> Tensor:
    return tensor(x.shape, lambda j: sum_over(r, lambda t: dy[t * x.shape + j]))


@operator
def roll(x: Tensor, s: Index) -> Tensor:
    require(s.len == x.rank)
    return tensor(x.shape, lambda i: x[(i - s) % x.shape])


@gradient(roll)
def roll_grad(dy: Tensor, x: Tensor, s: Index) -> Tensor:
    return roll(dy, -s)


@gradient(roll)
def wrong_roll_grad(dy: Tensor, x: Tensor, s: Index) -> Tensor:
    return roll(dy, s)


@operator
def strided_convolution(x: Tensor, w: Tensor, s: Int, p: Nat) -> Tensor:
    (n,) = x.dims(1)
    (k,) = w.dims(1)
    require((s >= 1) & (k <= n + 2 * p))
    return tensor(
        [(n + 2 * p - k) // s + 1],
        lambda i: sum_over(
            k, lambda t: where((0 <= i[0] * s + t - p) & (i[0] * s + t - p < n), x[i[0] * s + t - p], 0) * w[t]
        ),
    )


@operator
def convolution(x: Tensor, w: Tensor) -> Tensor:
    require((w.rank == x.rank) & (w.shape <= x.shape))
    return tensor(x.shape - w.shape + 1, lambda i: sum_over(w.shape, lambda t: x[i + t] * w[t]))


@gradient(convolution)
def convolution_grad(dy: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return (
        tensor(
            x.shape, lambda j: sum_over(w.shape, lambda t: where((t <= j) & (j - t < dy.shape), dy[j - t] * w[t], 0))
        ),
        tensor(w.shape, lambda t: sum_over(dy.shape, lambda i: dy[i] * x[i + t])),
    )


@operator
def avgpool(x: Tensor, k: Shape) -> Tensor:
    require((k.len == x.rank) & (k >= 1))
    return tensor(x.shape // k, lambda i: sum_over(k, lambda t: x[i * k + t]) / numel(k))


@gradient(avgpool)
def avgpool_grad(dy: Tensor, x: Tensor, k: Shape) -> Tensor:
    return tensor(x.shape, lambda j: where(j // k < dy.shape, dy[j // k] / numel(k), 0))


@operator
def maxpool(x: Tensor, k: Shape) -> Tensor:
    require((k.len == x.rank) & (k >= 1))
    return tensor(x.shape // k, lambda i: max_over(k, lambda t: x[i * k + t]))


@operator
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@gradient(relu)
def relu_grad(dy: Tensor, x: Tensor) -> Tensor:
    return tensor(x.shape, lambda j: where(x[j] > 0, dy[j], 0))


@gradient(relu)
def wrong_relu_grad(dy: Tensor, x: Tensor) -> Tensor:
    return tensor(x.shape, lambda j: where(x[j] > -100, dy[j], 0))


@operator
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


@gradient(sigmoid)
def sigmoid_grad(dy: Tensor, x: Tensor) -> Tensor:
    y = sigmoid(x)
    return tensor(x.shape, lambda j: dy[j] * y[j] * (1 - y[j]))


@gradient(sigmoid)
def wrong_sigmoid_grad(dy: Tensor, x: Tensor) -> Tensor:
    y = sigmoid(x)
    return tensor(x.shape, lambda j: dy[j] * y[j] * (1 + y[j]))


@operator
def gelu(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: x[i] * (1 + erf(x[i] / sqrt(2))) / 2)


@gradient(gelu)
def gelu_grad(dy: Tensor, x: Tensor) -> Tensor:
    return tensor(
        x.shape, lambda j: dy[j] * ((1 + erf(x[j] / sqrt(2))) / 2 + x[j] * exp(-x[j] * x[j] / 2) / sqrt(2 * pi))
    )


@operator
def many_functions(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: tanh(x[i]) * sin(x[i]) + log(1 + exp(x[i])) + abs(x[i]) + sqrt(1 + x[i] ** 2))


@operator
def rms_norm(x: Tensor, w: Tensor, eps: Real) -> Tensor:
    require(x.rank >= 1)
    require(w.shape == [x.shape[-1]])
    require(eps > 0)
    n = x.shape[-1]
    return tensor(x.shape, lambda i: x[i] * w[i[-1]] / sqrt(sum_over(n, lambda k: x[join(i[:-1], k)] ** 2) / n + eps))


@gradient(ops.gather_rows)
def wrong_gather_rows_grad(dy: Tensor, x: Tensor, rows: Indices) -> Tensor:
    n = rows.shape[0]

    def e(j):
        last = max_over(n, lambda k: where(rows[k] == j[0], k, -1))
        return where((n > 0) & (last >= 0), dy[setd(j, 0, last)], 0)

    return tensor(x.shape, e)


@operator
def diag(x: Tensor) -> Tensor:
    n, m = x.dims(2)
    return tensor([minimum(n, m)], lambda i: x[i[0], i[0]])


@gradient(diag)
def diag_grad(dy: Tensor, x: Tensor) -> Tensor:
    return tensor(x.shape, lambda j: where(j[0] == j[1], dy[j[0]], 0))


@operator
def prod(x: Tensor) -> Tensor:
    return product_over(x.shape, lambda i: x[i])


@operator
def split_equal(x: Tensor, p: Int) -> Tensors:
    require((x.rank >= 1) & (p >= 1))
    require(x.shape[0] % p == 0)
    n = x.shape[0] // p
    return sequence(p, lambda k: tensor(setd(x.shape, 0, n), lambda i: x[setd(i, 0, k * n + i[0])]))


@operator
def stack(xs: Tensors) -> Tensor:
    require(xs.len >= 1)
    require(for_all(xs.len, lambda k: xs[k].shape == xs[0].shape))
    return tensor(join(xs.len, xs[0].shape), lambda i: xs[i[0]][i[1:]])


@operator
def optional_bias(x: Tensor, b: Tensor | None = None, *, mode: Literal["a", "b"] = "a") -> Tensor:
    y = x if b is None else ops.add(x, b)
    return y * 2 if mode == "a" else y


@operator
def reflect(x: Tensor, p: Shape) -> Tensor:
    require((p.len == x.rank) & (p < x.shape))
    return tensor(x.shape + 2 * p, lambda i: x[x.shape - 1 - abs(x.shape - 1 - abs(i - p))])


@operator
def wrong_reflect(x: Tensor, p: Shape) -> Tensor:
    require((p.len == x.rank) & (p <= x.shape))
    return tensor(x.shape + 2 * p, lambda i: x[x.shape - 1 - abs(x.shape - 1 - abs(i - p))])


@operator
def pixel_shuffle(x: Tensor, r: Int) -> Tensor:
    c, h, w = x.dims(3)
    require(r >= 1)
    require(c % (r * r) == 0)
    return tensor(
        [c // (r * r), h * r, w * r], lambda i: x[i[0] * r * r + i[1] % r * r + i[2] % r, i[1] // r, i[2] // r]
    )


@operator
def padded_with_own_entry(x: Tensor) -> Tensor:
    (n,) = x.dims(1)
    require(n >= 1)
    return ops.pad(x, [1], [1], [0], x[0])


@operator
def weighted_sum(x: Tensor, y: Tensor, axis: Int) -> Tensor:
    return ops.sum_axis(ops.mul(x, y), axis)


@operator
def mean_embedding(table: Tensor, rows: Indices) -> Tensor:
    return ops.mean_axis(ops.gather_rows(table, rows), 0)


@operator
def tiled_and_squashed(x: Tensor, reps: Shape) -> Tensor:
    tiled = ops.tile(x, reps)
    return tensor(tiled.shape, lambda i: tanh(tiled[i]) * tiled[i])


WRITTEN = [value for value in globals().values() if isinstance(value, Operator)]
DERIVED = [DerivedGradient(op) for op in WRITTEN if not isinstance(op, Gradient) and "wrong" not in op.name]


@pytest.mark.parametrize("definition", WRITTEN, ids=lambda definition: definition.name)
def test_written(definition):
    proof = opsem.prove(definition, raise_exception=False)
    assert proof.status == ("refuted" if "wrong" in definition.name else "proved"), proof


@pytest.mark.parametrize("derived", DERIVED, ids=lambda derived: derived.name)
def test_derived_gradient_is_the_adjoint(derived):
    assert opsem.prove(derived).status == "proved"


def test_chain_rule_does_not_pass_on_a_wrong_gradient():
    @operator
    def doubled(x: Tensor) -> Tensor:
        return x * 2

    @gradient(doubled)
    def too_small(dy: Tensor, x: Tensor) -> Tensor:
        return dy

    @operator
    def outer(x: Tensor) -> Tensor:
        return ops.sum_to(doubled(x), [])

    assert opsem.prove(outer.gradient, raise_exception=False).status == "refuted"


def test_a_gradient_that_is_free_at_its_kink_is_not_passed_on():
    @operator
    def larger(x: Tensor, y: Tensor) -> Tensor:
        require(x.shape == y.shape)
        return tensor(x.shape, lambda i: maximum(x[i], y[i]))

    @gradient(larger)
    def both_on_a_tie(dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        to_x = tensor(x.shape, lambda j: where(x[j] >= y[j], dy[j], 0))
        return to_x, tensor(x.shape, lambda j: where(y[j] >= x[j], dy[j], 0))

    @operator
    def itself(x: Tensor) -> Tensor:
        return larger(x, x)

    assert opsem.prove(both_on_a_tie)
    assert opsem.prove(itself.gradient)
    assert opsem.evaluate(itself.gradient, [1.0], [5.0]).tolist() == [1.0]


def test_a_guard_that_keeps_a_call_in_its_domain_also_guards_its_gradient():
    @operator
    def logarithm(x: Tensor) -> Tensor:
        return log(x)

    @gradient(logarithm)
    def junk_outside(dy: Tensor, x: Tensor) -> Tensor:
        return tensor(x.shape, lambda j: where(x > 0, dy[j] / x[j], 7))

    @operator
    def guarded(x: Tensor) -> Tensor:
        y = logarithm(x)
        return tensor(x.shape, lambda i: where(x > 0, y[i], x[i]))

    assert opsem.evaluate(guarded.gradient, [1.0, 1.0], [0.0, -2.0]).tolist() == [1, 1]
    assert opsem.evaluate(guarded.gradient, [1.0, 1.0], [2.0, 4.0]).tolist() == [0.5, 0.25]
    assert opsem.prove(guarded.gradient)
