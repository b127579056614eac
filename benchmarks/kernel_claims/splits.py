"""Merging the results of keys that were split."""

from kernel_claims.formulas import by_softmax, ceil_div, part_of, sum_of, weighted_mean
from opsem import ops
from opsem.spec import (
    Bool,
    Nat,
    Real,
    Tensor,
    exp,
    log,
    max_over,
    maximum,
    minimum,
    require,
    sqrt,
    sum_over,
    tensor,
    theorem,
)


@theorem
def two_splits_merge(s: Tensor, v: Tensor, cut: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require((1 <= cut) & (cut < n))
    (m1, l1, o1), (m2, l2, o2) = part_of(s, v, 0, cut), part_of(s, v, cut, n - cut)
    a, b = exp(m1 - maximum(m1, m2)), exp(m2 - maximum(m1, m2))
    return (a * o1 + b * o2) / (a * l1 + b * l2) == wanted


@theorem
def two_splits_merge_by_logsumexp(s: Tensor, v: Tensor, cut: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require((1 <= cut) & (cut < n))
    (m1, l1, o1), (m2, l2, o2) = part_of(s, v, 0, cut), part_of(s, v, cut, n - cut)
    a, b = m1 + log(l1), m2 + log(l2)
    whole = log(exp(a) + exp(b))
    return exp(a - whole) * (o1 / l1) + exp(b - whole) * (o2 / l2) == wanted


@theorem
def many_splits_merge(s: Tensor, v: Tensor, splits: Nat, size: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require(n == splits * size)

    def lse(t):
        top, mass, _ = part_of(s, v, t * size, size)
        return top + log(mass)

    def out(t):
        _, mass, total = part_of(s, v, t * size, size)
        return total / mass

    top = max_over(splits, lse)
    merged = sum_over(splits, lambda t: exp(lse(t) - top) * out(t)) / sum_over(splits, lambda t: exp(lse(t) - top))
    return merged == wanted


@theorem
def attention_of_joined_keys(q: Tensor, k1: Tensor, v1: Tensor, k2: Tensor, v2: Tensor) -> Bool:
    (m, d), (n1, _), (n2, _), (_, e), _ = q.dims(2), k1.dims(2), k2.dims(2), v1.dims(2), v2.dims(2)
    require((k1.shape[1] == d) & (k2.shape[1] == d) & (n1 >= 1) & (n2 >= 1))
    require((v1.shape[0] == n1) & (v2.shape == [n2, e]))
    o1, o2 = ops.attention(q, k1, v1, False, scale=1.0), ops.attention(q, k2, v2, False, scale=1.0)
    l1, l2 = (ops.logsumexp(ops.matmul(q, ops.permute(k, [1, 0])), 1) for k in (k1, k2))
    merged = tensor([m, e], lambda i: (exp(l1[i[0]]) * o1[i] + exp(l2[i[0]]) * o2[i]) / (exp(l1[i[0]]) + exp(l2[i[0]])))
    return merged == ops.attention(q, ops.concat(k1, k2, 0), ops.concat(v1, v2, 0), False, scale=1.0)


@theorem
def logsumexp_of_two_parts(x: Tensor, y: Tensor) -> Bool:
    (n,), (m,) = x.dims(1), y.dims(1)
    require((n >= 1) & (m >= 1))
    a, b = ops.logsumexp(x, 0)[()], ops.logsumexp(y, 0)[()]
    return ops.logsumexp(ops.concat(x, y, 0), 0)[()] == maximum(a, b) + log(1 + exp(-abs(a - b)))


@theorem
def variances_merge(x: Tensor, y: Tensor) -> Bool:
    (n,), (m,) = x.dims(1), y.dims(1)
    require((n >= 1) & (m >= 1))

    def spread(t):
        mean = ops.mean_axis(t, 0)[()]
        return sum_over(t.shape[0], lambda k: (t[k] - mean) ** 2)

    gap = ops.mean_axis(x, 0)[()] - ops.mean_axis(y, 0)[()]
    return spread(ops.concat(x, y, 0)) == spread(x) + spread(y) + gap * gap * n * m / (n + m)


@theorem
def split_keys_by_window(q: Tensor, k: Tensor, v: Tensor, cut: Nat) -> Bool:
    (m, d), (n, _), (_, e) = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape[1] == d) & (v.shape[0] == n) & (1 <= cut) & (cut < n) & (d >= 1))

    def part(start, size):
        kk, vv = ops.window(k, [start, 0], [size, d]), ops.window(v, [start, 0], [size, e])
        return ops.attention(q, kk, vv, False), ops.logsumexp(ops.matmul(q, ops.permute(kk, [1, 0])) / sqrt(d), 1)

    (o1, l1), (o2, l2) = part(0, cut), part(cut, n - cut)

    def entry(i):
        top = maximum(l1[i[0]], l2[i[0]])
        a, b = exp(l1[i[0]] - top), exp(l2[i[0]] - top)
        return (a * o1[i] + b * o2[i]) / (a + b)

    return tensor([m, e], entry) == ops.attention(q, k, v, False)


@theorem
def split_keys_by_sigmoid(s1: Tensor, v1: Tensor, s2: Tensor, v2: Tensor) -> Bool:
    (_, o1), (_, o2) = by_softmax(s1, v1), by_softmax(s2, v2)
    l1, l2 = ops.logsumexp(s1, 0)[()], ops.logsumexp(s2, 0)[()]
    return (
        o1 - (o1 - o2) / (1 + exp(l1 - l2)) == ops.dot(ops.softmax(ops.concat(s1, s2, 0), 0), ops.concat(v1, v2, 0))[()]
    )


@theorem
def flash_decoding(s: Tensor, v: Tensor) -> Bool:
    a, b = s.dims(2)
    require((v.shape == s.shape) & (a >= 1) & (b >= 1))
    outs = ops.sum_axis(ops.mul(ops.softmax(s, 1), v), 1)
    return ops.dot(ops.softmax(ops.logsumexp(s, 1), 0), outs) == ops.dot(
        ops.softmax(ops.reshape(s, [a * b]), 0), ops.reshape(v, [a * b])
    )


@theorem
def merge_is_associative(m1: Real, l1: Real, m2: Real, l2: Real, m3: Real, l3: Real) -> Bool:
    def merge(a, b):
        m = maximum(a[0], b[0])
        return m, a[1] * exp(a[0] - m) + b[1] * exp(b[0] - m)

    x, y = merge(merge((m1, l1), (m2, l2)), (m3, l3)), merge((m1, l1), merge((m2, l2), (m3, l3)))
    return (x[0] == y[0]) & (x[1] == y[1])


@theorem
def cascade_merge(q: Tensor, k1: Tensor, v1: Tensor, k2: Tensor, v2: Tensor) -> Bool:
    (d,), (n1, _), (n2, _), (_, e) = q.dims(1), k1.dims(2), k2.dims(2), v1.dims(2)
    require(
        (k1.shape[1] == d) & (k2.shape[1] == d) & (v1.shape[0] == n1) & (v2.shape == [n2, e]) & (n1 >= 1) & (n2 >= 1)
    )

    def part(k, v):
        s = ops.mv(k, q)
        top = ops.max_axis(s, 0)[()]
        return top, sum_of(ops.exp(s - top)), ops.mtv(v, ops.softmax(s, 0))

    (m1, l1, o1), (m2, l2, o2) = part(k1, v1), part(k2, v2)
    w1, w2 = l1 * exp(m1 - maximum(m1, m2)), l2 * exp(m2 - maximum(m1, m2))
    return (
        tensor([e], lambda i: (w1 * o1[i] + w2 * o2[i]) / (w1 + w2))
        == part(ops.concat(k1, k2, 0), ops.concat(v1, v2, 0))[2]
    )


@theorem
def ragged_splits_merge(s: Tensor, v: Tensor, size: Nat) -> Bool:
    (n,) = s.dims(1)
    require((v.shape == s.shape) & (n >= 1) & (size >= 1))

    def w(t):
        return minimum(size, n - t * size)

    def mass(t):
        return sum_over(w(t), lambda j: exp(s[t * size + j]))

    def out(t):
        return sum_over(w(t), lambda j: exp(s[t * size + j]) * v[t * size + j]) / mass(t)

    return (
        sum_over(ceil_div(n, size), lambda t: mass(t) * out(t)) / sum_over(ceil_div(n, size), mass)
        == ops.dot(ops.softmax(s, 0), v)[()]
    )
