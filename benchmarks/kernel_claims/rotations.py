"""Rotations keep lengths and angles."""

from kernel_claims.formulas import interleaved
from opsem import ops
from opsem.spec import (
    Bool,
    Nat,
    Real,
    Tensor,
    cos,
    for_all,
    require,
    sin,
    sqrt,
    sum_over,
    tensor,
    theorem,
    where,
)


def squares(x):
    return sum_over(x.shape, lambda i: x[i] * x[i])


@theorem
def rope_keeps_the_norm(x: Tensor, angle: Tensor) -> Bool:
    (n,), (half,) = x.dims(1), angle.dims(1)
    require(n == 2 * half)
    return squares(ops.rope(x, ops.cos(angle), ops.sin(angle))) == squares(x)


@theorem
def rope_by_tables_keeps_each_norm(x: Tensor, c: Tensor, s: Tensor) -> Bool:
    (rows, n), (_, half) = x.dims(2), c.dims(2)
    require((n == 2 * half) & (c.shape[0] == rows) & (s.shape == c.shape))
    require(for_all(c.shape, lambda i: c[i] * c[i] + s[i] * s[i] == 1))
    y = ops.rope(x, c, s)
    return ops.sum_axis(ops.mul(y, y), 1) == ops.sum_axis(ops.mul(x, x), 1)


@theorem
def interleaved_rope_keeps_the_norm(x: Tensor, angle: Tensor) -> Bool:
    (n,), (half,) = x.dims(1), angle.dims(1)
    require(n == 2 * half)
    return squares(interleaved(x, angle)) == squares(x)


@theorem
def rope_sees_only_the_distance(q: Tensor, k: Tensor, rate: Tensor, s: Real, t: Real) -> Bool:
    (n,), (half,) = q.dims(1), rate.dims(1)
    require((n == 2 * half) & (k.shape == q.shape))

    def turned(x, position):
        return ops.rope(x, ops.cos(rate * position), ops.sin(rate * position))

    return ops.dot(turned(q, s), turned(k, t)) == ops.dot(turned(q, s - t), k)


@theorem
def rope_is_undone(x: Tensor, angle: Tensor) -> Bool:
    (n,), (half,) = x.dims(1), angle.dims(1)
    require(n == 2 * half)
    return ops.rope(ops.rope(x, ops.cos(angle), ops.sin(angle)), ops.cos(angle), -ops.sin(angle)) == x


@theorem
def rotation_of_pairs_keeps_the_length(x: Tensor, angle: Tensor) -> Bool:
    (n, two), _ = x.dims(2), angle.dims(1)
    require((two == 2) & (angle.shape[0] == n))

    def after(k):
        c, s = cos(angle[k]), sin(angle[k])
        return (x[k, 0] * c - x[k, 1] * s) ** 2 + (x[k, 0] * s + x[k, 1] * c) ** 2

    return sqrt(sum_over(n, after)) == sqrt(squares(x))


@theorem
def orthogonal_matrix_keeps_the_norm(r: Tensor, x: Tensor) -> Bool:
    (n,), _ = x.dims(1), r.dims(2)
    require(r.shape == [n, n])
    require(for_all([n, n], lambda i: sum_over(n, lambda k: r[k, i[0]] * r[k, i[1]]) == where(i[0] == i[1], 1, 0)))
    return squares(ops.mv(r, x)) == squares(x)


@theorem
def rope_norm_any_rank(x: Tensor, c: Tensor, s: Tensor) -> Bool:
    (half,) = c.dims(1)
    require((x.rank >= 1) & (s.shape == c.shape))
    require(x.shape[-1] == 2 * half)
    require(for_all(half, lambda k: c[k] ** 2 + s[k] ** 2 == 1))
    y = ops.rope(x, c, s)
    return ops.sum_axis(ops.mul(y, y), -1) == ops.sum_axis(ops.mul(x, x), -1)


@theorem
def rope_keeps_dot(q: Tensor, k: Tensor, c: Tensor, s: Tensor) -> Bool:
    (n,), (half,) = q.dims(1), c.dims(1)
    require((n == 2 * half) & (k.shape == q.shape) & (s.shape == c.shape))
    require(for_all(half, lambda j: c[j] * c[j] == 1 - s[j] * s[j]))
    return ops.dot(ops.rope(q, c, s), ops.rope(k, c, s)) == ops.dot(q, k)


@theorem
def givens(x: Tensor, a: Nat, b: Nat, t: Real) -> Bool:
    (n,) = x.dims(1)
    require((a < b) & (b < n))
    y = tensor(
        [n],
        lambda i: where(
            i[0] == a, cos(t) * x[a] - sin(t) * x[b], where(i[0] == b, sin(t) * x[a] + cos(t) * x[b], x[i])
        ),
    )
    return ops.dot(y, y) == ops.dot(x, x)


@theorem
def householder(x: Tensor, u: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(u.shape == x.shape)
    require(ops.dot(u, u)[()] == 1)
    y = tensor([n], lambda i: x[i] - 2 * u[i] * ops.dot(u, x)[()])
    return ops.dot(y, y) == ops.dot(x, x)


@theorem
def rope_composes(x: Tensor, a: Tensor, b: Tensor) -> Bool:
    (n,), (half,) = x.dims(1), a.dims(1)
    require((n == 2 * half) & (b.shape == a.shape))

    def r(x, t):
        return ops.rope(x, ops.cos(t), ops.sin(t))

    return r(r(x, a), b) == r(x, ops.add(a, b))


@theorem
def rotate_half_keeps_norm(x: Tensor, t: Tensor) -> Bool:
    (m, n), (_, h) = x.dims(2), t.dims(2)
    require((n == 2 * h) & (t.shape[0] == m))
    rot = ops.concat(-ops.window(x, [0, h], [m, h]), ops.window(x, [0, 0], [m, h]), 1)
    tt = ops.concat(t, t, 1)
    y = ops.add(ops.mul(x, ops.cos(tt)), ops.mul(rot, ops.sin(tt)))
    return ops.frob(y, y) == ops.frob(x, x)


@theorem
def rope_pair_length(x: Tensor, c: Tensor, s: Tensor, r: Nat, j: Nat) -> Bool:
    (m, n), (_, h) = x.dims(2), c.dims(2)
    require((n == 2 * h) & (c.shape[0] == m) & (s.shape == c.shape) & (r < m) & (j < h))
    require(ops.add(ops.mul(c, c), ops.mul(s, s)) == tensor(c.shape, lambda i: 1.0))
    y = ops.rope(x, c, s)
    return y[r, j] ** 2 + y[r, j + h] ** 2 == x[r, j] ** 2 + x[r, j + h] ** 2


@theorem
def butterfly_keeps_norm(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n % 2 == 0)
    h = n // 2
    y = tensor([n], lambda i: where(i[0] < h, x[i] + x[i[0] + h], x[i[0] - h] - x[i]) / sqrt(2.0))
    return ops.dot(y, y) == ops.dot(x, x)
