"""Fusing, folding and reordering the operators of a network."""

import math

from kernel_claims.formulas import ceil_div, product_sizes, sum_of, transposed
from opsem import ops
from opsem.spec import (
    Bool,
    Indices,
    Nat,
    Real,
    Tensor,
    exp,
    log,
    require,
    sqrt,
    sum_over,
    tensor,
    theorem,
    where,
)


@theorem
def transpose_product(a: Tensor, b: Tensor) -> Bool:
    product_sizes(a, b)
    return transposed(ops.matmul(a, b)) == ops.matmul(transposed(b), transposed(a))


@theorem
def lora_merge(x: Tensor, w: Tensor, a: Tensor, b: Tensor, s: Real) -> Bool:
    _m, k, n = product_sizes(x, w)
    product_sizes(a, b)
    require((a.shape[0] == k) & (b.shape[1] == n))
    return ops.matmul(x, ops.add(w, ops.matmul(a, b) * s)) == ops.add(
        ops.matmul(x, w), ops.matmul(ops.matmul(x, a), b) * s
    )


@theorem
def row_parallel(x1: Tensor, x2: Tensor, w1: Tensor, w2: Tensor) -> Bool:
    m, _, n = product_sizes(x1, w1)
    product_sizes(x2, w2)
    require((x2.shape[0] == m) & (w2.shape[1] == n))
    return ops.matmul(ops.concat(x1, x2, 1), ops.concat(w1, w2, 0)) == ops.add(ops.matmul(x1, w1), ops.matmul(x2, w2))


@theorem
def zero_points(a: Tensor, b: Tensor, za: Real, zb: Real) -> Bool:
    m, k, n = product_sizes(a, b)
    return ops.matmul(a - za, b - zb) == tensor(
        [m, n],
        lambda i: ops.matmul(a, b)[i] - zb * ops.sum_axis(a, 1)[i[0]] - za * ops.sum_axis(b, 0)[i[1]] + k * za * zb,
    )


@theorem
def rms_weight_folds(x: Tensor, g: Tensor, w: Tensor, eps: Real) -> Bool:
    m, k, n = product_sizes(x, w)
    require((g.shape == [k]) & (eps > 0) & (k >= 1))
    return ops.matmul(ops.rms_norm(x, g, eps), w) == tensor(
        [m, n],
        lambda i: (
            sum_over(k, lambda t: x[i[0], t] * (g[t] * w[t, i[1]]))
            / sqrt(sum_over(k, lambda t: x[i[0], t] ** 2) / k + eps)
        ),
    )


@theorem
def layer_norm_ignores_shift(x: Tensor, w: Tensor, b: Tensor, c: Real, eps: Real) -> Bool:
    _m, n = x.dims(2)
    require((w.shape == [n]) & (b.shape == [n]) & (eps > 0) & (n >= 1))
    return ops.layer_norm(x + c, w, b, eps) == ops.layer_norm(x, w, b, eps)


@theorem
def log_softmax_is_log(x: Tensor) -> Bool:
    _m, n = x.dims(2)
    require(n >= 1)
    return ops.log(ops.softmax(x, 1)) == ops.log_softmax(x, 1)


@theorem
def delayed_division(s: Tensor, v: Tensor) -> Bool:
    _m, k, _n = product_sizes(s, v)
    require(k >= 1)
    e = ops.exp(s)
    return ops.matmul(ops.softmax(s, 1), v) == ops.div(ops.matmul(e, v), ops.sum_axis_keep(e, 1))


@theorem
def flash_backward_delta(p: Tensor, v: Tensor, dy: Tensor) -> Bool:
    m, _k, n = product_sizes(p, v)
    require(dy.shape == [m, n])
    return ops.sum_axis(ops.mul(p, ops.matmul(dy, transposed(v))), 1) == ops.sum_axis(ops.mul(dy, ops.matmul(p, v)), 1)


@theorem
def key_bias_is_idle(q: Tensor, k: Tensor, v: Tensor, b: Tensor) -> Bool:
    (_m, d), (n, _), (_, _e) = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape[1] == d) & (v.shape[0] == n) & (n >= 1) & (b.shape == [d]))
    return ops.attention(q, ops.add(k, b), v, False) == ops.attention(q, k, v, False)


@theorem
def embedding_is_one_hot(w: Tensor, ids: Indices) -> Bool:
    (n, d), (m,) = w.dims(2), ids.dims(1)
    require((0 <= ids) & (ids < n))
    return tensor(
        [m, d], lambda i: sum_over(n, lambda t: where(ids[i[0]] == t, 1.0, 0.0) * w[t, i[1]])
    ) == ops.gather_rows(w, ids)


@theorem
def heads_round_trip(x: Tensor, h: Nat) -> Bool:
    b, s, w = x.dims(3)
    require(h >= 1)
    require(w % h == 0)
    y = ops.permute(ops.reshape(x, [b, s, h, w // h]), [0, 2, 1, 3])
    return ops.reshape(ops.permute(y, [0, 2, 1, 3]), x.shape) == x


@theorem
def upsample_then_pool(x: Tensor, r: Nat) -> Bool:
    n, c, h, w = x.dims(4)
    require((r >= 1) & (h >= 1) & (w >= 1))
    return (
        ops.avg_pool2d(tensor([n, c, h * r, w * r], lambda i: x[i[0], i[1], i[2] // r, i[3] // r]), [r, r], [r, r]) == x
    )


@theorem
def relu_commutes_with_max(x: Tensor) -> Bool:
    _m, n = x.dims(2)
    require(n >= 1)
    return ops.max_axis(ops.relu(x), 1) == ops.relu(ops.max_axis(x, 1))


@theorem
def grid_stride(x: Tensor, threads: Nat) -> Bool:
    (n,) = x.dims(1)
    require(threads >= 1)
    return sum_over(threads, lambda t: sum_over(ceil_div(n - t, threads), lambda j: x[t + j * threads])) == sum_of(x)


@theorem
def reverse_cumsum(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    return ops.flip(ops.cumsum(ops.flip(x, 0), 0), 0) == tensor([n], lambda i: sum_of(x) - ops.cumsum(x, 0)[i] + x[i])


@theorem
def sigmoid_by_tanh(x: Tensor) -> Bool:
    return ops.sigmoid(x) == ops.tanh(x / 2) / 2 + 0.5


@theorem
def softmax_in_base_two(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)

    def exp2(a):
        return exp(a * log(2.0))

    return tensor([n], lambda i: exp2(x[i] / log(2.0)) / sum_over(n, lambda k: exp2(x[k] / log(2.0)))) == ops.softmax(
        x, 0
    )


@theorem
def padded_keys_are_masked(s: Tensor, v: Tensor, n: Nat) -> Bool:
    (size,) = s.dims(1)
    require((v.shape == s.shape) & (1 <= n) & (n <= size))
    p = ops.softmax(tensor([size], lambda i: where(i[0] < n, s[i], -math.inf)), 0)
    return ops.dot(p, v) == ops.dot(ops.softmax(ops.window(s, [0], [n]), 0), ops.window(v, [0], [n]))


@theorem
def squared_distances(a: Tensor, b: Tensor) -> Bool:
    (m, d), (n, _) = a.dims(2), b.dims(2)
    require(b.shape[1] == d)
    return tensor([m, n], lambda i: sum_over(d, lambda t: (a[i[0], t] - b[i[1], t]) ** 2)) == tensor(
        [m, n],
        lambda i: (
            ops.sum_axis(ops.mul(a, a), 1)[i[0]]
            + ops.sum_axis(ops.mul(b, b), 1)[i[1]]
            - 2 * ops.matmul(a, transposed(b))[i]
        ),
    )
