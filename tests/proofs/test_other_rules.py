"""Rules that are not in the library, each proved from its statement alone."""

from collections.abc import Callable

import pytest

import opsem
from opsem import ops
from opsem.ops import (
    add,
    broadcast_to,
    concat,
    div,
    flip,
    gather_rows,
    matmul,
    max_axis,
    mean_axis,
    mse,
    mul,
    one_hot,
    pad,
    permute,
    place,
    reshape,
    softmax,
    strided_slice,
    sum_axis,
    sum_axis_keep,
    sum_to,
    tile,
    window,
)
from opsem.spec import (
    Bool,
    Claim,
    Indices,
    Int,
    Mask,
    Nat,
    Real,
    Shape,
    Tensor,
    axis_of,
    broadcastable,
    compose,
    cos,
    exp,
    for_all,
    is_permutation,
    join,
    maximum,
    numel,
    require,
    sequence,
    setd,
    sin,
    stretches,
    sum_over,
    tanh,
    tensor,
    theorem,
    where,
)


def same_ranks(x, *s):
    for t in s:
        require(t.len == x.rank)


def joined_axis(a, x, *o):
    k = axis_of(x, a)
    for y in o:
        require(setd(x.shape, k, 0) == setd(y.shape, k, 0))
    return k


@theorem
def flip_comm(x: Tensor, a: Int, b: Int) -> Bool:
    axis_of(x, a)
    axis_of(x, b)
    return flip(flip(x, a), b) == flip(flip(x, b), a)


@theorem
def sum_flip(x: Tensor, a: Int) -> Bool:
    axis_of(x, a)
    return sum_axis(flip(x, a), a) == sum_axis(x, a)


@theorem
def max_flip(x: Tensor, a: Int) -> Bool:
    require(x.shape[axis_of(x, a)] >= 1)
    return max_axis(flip(x, a), a) == max_axis(x, a)


@theorem
def max_concat(x: Tensor, y: Tensor, a: Int) -> Bool:
    k = joined_axis(a, x, y)
    require((x.shape[k] >= 1) & (y.shape[k] >= 1))
    m, n = (max_axis(x, a), max_axis(y, a))
    return max_axis(concat(x, y, a), a) == tensor(m.shape, lambda i: maximum(m[i], n[i]))


@theorem
def max_comm(x: Tensor, a: Nat, b: Nat) -> Bool:
    require((a < b) & (b < x.rank) & (x.shape >= 1))
    return max_axis(max_axis(x, b), a) == max_axis(max_axis(x, a), b - 1)


@theorem
def pad_pad(x: Tensor, a: Shape, b: Shape, c: Shape, d: Shape, v: Real) -> Bool:
    same_ranks(x, a, b, c, d)
    return pad(pad(x, a, b, 0 * a, v), c, d, 0 * a, v) == pad(x, a + c, b + d, 0 * a, v)


@theorem
def pad_pad_interior(x: Tensor, a: Shape, b: Shape, m: Shape, c: Shape, d: Shape, v: Real) -> Bool:
    same_ranks(x, a, b, c, d, m)
    return pad(pad(x, a, b, m, v), c, d, 0 * a, v) == pad(x, a + c, b + d, m, v)


@theorem
def sum_pad(x: Tensor, a: Int, b: Nat, c: Nat) -> Bool:
    k = axis_of(x, a)
    z = 0 * x.shape
    return sum_axis(pad(x, setd(z, k, b), setd(z, k, c), z, 0), a) == sum_axis(x, a)


@theorem
def sum_pad_all(x: Tensor, b: Shape, c: Shape, m: Shape) -> Bool:
    same_ranks(x, b, c, m)
    return sum_to(pad(x, b, c, m, 0), []) == sum_to(x, [])


@theorem
def window_place(x: Tensor, u: Tensor, s: Shape) -> Bool:
    same_ranks(x, u.shape, s)
    require(s + u.shape <= x.shape)
    return window(place(x, u, s), s, u.shape) == u


@theorem
def place_window(x: Tensor, s: Shape, z: Shape) -> Bool:
    same_ranks(x, z, s)
    require(s + z <= x.shape)
    return place(x, window(x, s, z), s) == x


@theorem
def place_place(x: Tensor, u: Tensor, v: Tensor, s: Shape) -> Bool:
    same_ranks(x, u.shape, s)
    require((s + u.shape <= x.shape) & (u.shape == v.shape))
    return place(place(x, u, s), v, s) == place(x, v, s)


@theorem
def concat_windows(x: Tensor, a: Int, n: Nat) -> Bool:
    k = axis_of(x, a)
    require(n <= x.shape[k])
    z = 0 * x.shape
    return concat(window(x, z, setd(x.shape, k, n)), window(x, setd(z, k, n), setd(x.shape, k, x.shape[k] - n)), a) == x


@theorem
def tile_is_concat(x: Tensor, a: Int) -> Bool:
    k = axis_of(x, a)
    return tile(x, setd(0 * x.shape + 1, k, 2)) == concat(x, x, a)


@theorem
def tile_one(x: Tensor) -> Bool:
    return tile(x, 0 * x.shape + 1) == x


@theorem
def tile_flip(x: Tensor, r: Shape, a: Int) -> Bool:
    same_ranks(x, r)
    axis_of(x, a)
    return tile(flip(x, a), r) == flip(tile(x, r), a)


@theorem
def sum_tile(x: Tensor, r: Shape) -> Bool:
    same_ranks(x, r)
    return sum_to(tile(x, r), []) == numel(r) * sum_to(x, [])


@theorem
def sum_axis_tile(x: Tensor, a: Int, n: Nat) -> Bool:
    k = axis_of(x, a)
    return sum_axis(tile(x, setd(0 * x.shape + 1, k, n)), a) == n * sum_axis(x, a)


@theorem
def broadcast_twice(x: Tensor, a: Shape, b: Shape) -> Bool:
    require(stretches(x.shape, a) & stretches(a, b))
    return broadcast_to(broadcast_to(x, a), b) == broadcast_to(x, b)


@theorem
def sum_to_twice(x: Tensor, a: Shape, b: Shape) -> Bool:
    require(stretches(a, x.shape) & stretches(b, a))
    return sum_to(sum_to(x, a), b) == sum_to(x, b)


@theorem
def sum_to_self(x: Tensor) -> Bool:
    return sum_to(x, x.shape) == x


@theorem
def keep_is_sum_to(x: Tensor, a: Int) -> Bool:
    k = axis_of(x, a)
    return sum_axis_keep(x, a) == sum_to(x, setd(x.shape, k, 1))


@theorem
def add_comm(x: Tensor, y: Tensor) -> Bool:
    require(broadcastable(x.shape, y.shape))
    return add(x, y) == add(y, x)


@theorem
def add_assoc(x: Tensor, y: Tensor, z: Tensor) -> Bool:
    require(broadcastable(x.shape, y.shape) & broadcastable(add(x, y).shape, z.shape))
    return add(add(x, y), z) == add(x, add(y, z))


@theorem
def div_div(x: Tensor, y: Tensor, z: Tensor) -> Bool:
    require((x.shape == y.shape) & (z.shape == x.shape) & for_all(y.shape, lambda i: (y[i] != 0) & (z[i] != 0)))
    return div(div(x, y), z) == div(x, mul(y, z))


@theorem
def sum_add(x: Tensor, y: Tensor, a: Int) -> Bool:
    axis_of(x, a)
    require(x.shape == y.shape)
    return sum_axis(add(x, y), a) == add(sum_axis(x, a), sum_axis(y, a))


@theorem
def perm_add(x: Tensor, y: Tensor, p: Shape) -> Bool:
    same_ranks(x, p)
    require((x.shape == y.shape) & is_permutation(p))
    return permute(add(x, y), p) == add(permute(x, p), permute(y, p))


@theorem
def perm_id(x: Tensor) -> Bool:
    return permute(x, sequence(x.rank, lambda k: k)) == x


@theorem
def perm_sum(x: Tensor, p: Shape) -> Bool:
    same_ranks(x, p)
    require(is_permutation(p))
    return sum_to(permute(x, p), []) == sum_to(x, [])


@theorem
def perm_window(x: Tensor, p: Shape, s: Shape, z: Shape) -> Bool:
    same_ranks(x, p, s, z)
    require(is_permutation(p) & (s + z <= x.shape))
    return permute(window(x, s, z), p) == window(permute(x, p), compose(s, p), compose(z, p))


@theorem
def perm_flip(x: Tensor, p: Shape, a: Nat) -> Bool:
    same_ranks(x, p)
    require(is_permutation(p) & (a < x.rank))
    return flip(permute(x, p), a) == permute(flip(x, p[a]), p)


@theorem
def perm_concat(x: Tensor, y: Tensor, p: Shape, a: Nat) -> Bool:
    same_ranks(x, p)
    require(is_permutation(p) & (a < x.rank))
    joined_axis(p[a], x, y)
    return concat(permute(x, p), permute(y, p), a) == permute(concat(x, y, p[a]), p)


@theorem
def matmul_transposed(a: Tensor, b: Tensor) -> Bool:
    _m, k = a.dims(2)
    other_k, _n = b.dims(2)
    require(k == other_k)

    def transposed(z):
        return permute(z, [1, 0])

    return transposed(matmul(a, b)) == matmul(transposed(b), transposed(a))


@theorem
def batched_matmul_transposed(a: Tensor, b: Tensor) -> Bool:
    require((a.rank >= 2) & (b.rank == a.rank) & (a.shape[:-2] == b.shape[:-2]) & (a.shape[-1] == b.shape[-2]))

    def transposed(z):
        return permute(z, join(sequence(z.rank - 2, lambda k: k), z.rank - 1, z.rank - 2))

    return transposed(matmul(a, b)) == matmul(transposed(b), transposed(a))


@theorem
def matmul_distributes(a: Tensor, b: Tensor, c: Tensor) -> Bool:
    require(
        (a.rank >= 2)
        & (b.rank >= 2)
        & (b.shape == c.shape)
        & (a.shape[-1] == b.shape[-2])
        & broadcastable(a.shape[:-2], b.shape[:-2])
    )
    return matmul(a, add(b, c)) == add(matmul(a, b), matmul(a, c))


@theorem
def matmul_of_halves(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Bool:
    m, k = a.dims(2)
    _, other_k = b.dims(2)
    _, n = c.dims(2)
    require((b.shape == [m, other_k]) & (c.shape == [k, n]) & (d.shape == [other_k, n]))
    return matmul(concat(a, b, 1), concat(c, d, 0)) == add(matmul(a, c), matmul(b, d))


@theorem
def split_k(a: Tensor, b: Tensor, p: Nat, q: Nat) -> Bool:
    m, k = a.dims(2)
    other_k, n = b.dims(2)
    require((k == other_k) & (k == p * q))
    return matmul(a, b) == tensor(
        [m, n], lambda i: sum_over(p, lambda s: sum_over(q, lambda t: a[i[0], s * q + t] * b[s * q + t, i[1]]))
    )


@theorem
def ragged(x: Tensor, q: Nat) -> Bool:
    (n,) = x.dims(1)
    require(q >= 1)
    return sum_axis(x, 0) == sum_over(
        (n + q - 1) // q, lambda s: sum_over(q, lambda t: where(s * q + t < n, x[s * q + t], 0))
    )


@theorem
def even_odd(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    return sum_axis(x, 0) == add(
        sum_axis(strided_slice(x, [0], [n], [2]), 0), sum_axis(strided_slice(x, [1], [n], [2]), 0)
    )


@theorem
def reshape_self(x: Tensor) -> Bool:
    return reshape(x, x.shape) == x


@theorem
def reshape_add(x: Tensor, y: Tensor, s: Shape) -> Bool:
    require((x.shape == y.shape) & (numel(s) == numel(x.shape)))
    return reshape(add(x, y), s) == add(reshape(x, s), reshape(y, s))


@theorem
def reshape_sum(x: Tensor, s: Shape) -> Bool:
    require(numel(s) == numel(x.shape))
    return sum_to(reshape(x, s), []) == sum_to(x, [])


@theorem
def reshape_adds_an_axis(x: Tensor) -> Bool:
    return reshape(x, join(1, x.shape)) == broadcast_to(x, join(1, x.shape))


@theorem
def keep_reshape(x: Tensor, a: Int) -> Bool:
    k = axis_of(x, a)
    return reshape(sum_axis(x, a), setd(x.shape, k, 1)) == sum_axis_keep(x, a)


@theorem
def split_last(x: Tensor, m: Nat, k: Nat) -> Bool:
    require((x.rank >= 1) & (x.shape[-1] == m * k))
    return sum_axis(sum_axis(reshape(x, join(x.shape[:-1], m, k)), -1), -1) == sum_axis(x, -1)


@theorem
def flat_window(x: Tensor, a: Nat, n: Nat) -> Bool:
    require((x.rank >= 1) & (a + n <= x.shape[0]))

    def flat(z):
        return reshape(z, [numel(z.shape)])

    row_size = numel(x.shape[1:])
    return flat(window(x, setd(0 * x.shape, 0, a), setd(x.shape, 0, n))) == window(
        flat(x), [a * row_size], [n * row_size]
    )


@theorem
def tile_reshape(x: Tensor, k: Nat) -> Bool:
    (n,) = x.dims(1)
    return reshape(broadcast_to(x, [k, n]), [k * n]) == tile(x, [k])


@theorem
def slice_window(x: Tensor, a: Shape, b: Shape) -> Bool:
    same_ranks(x, a, b)
    require((a <= b) & (b <= x.shape))
    return strided_slice(x, a, b, 0 * a + 1) == window(x, a, b - a)


@theorem
def slice_flip(x: Tensor, s: Shape, z: Shape, a: Int) -> Bool:
    same_ranks(x, s, z)
    k = axis_of(x, a)
    require(s + z <= x.shape)
    return window(flip(x, a), s, z) == flip(window(x, setd(s, k, x.shape[k] - s[k] - z[k]), z), a)


@theorem
def slice_bcast(x: Tensor, o: Shape, a: Shape, b: Shape, s: Shape) -> Bool:
    require((x.rank == 0) & (a.len == o.len) & (b.len == o.len) & (s.len == o.len) & (a <= b) & (b <= o) & (s >= 1))
    y = strided_slice(broadcast_to(x, o), a, b, s)
    return y == broadcast_to(x, y.shape)


@theorem
def one_hot_gathers(r: Indices, w: Tensor) -> Bool:
    r.dims(1)
    n, _ = w.dims(2)
    require((0 <= r) & (r < n))
    return matmul(one_hot(r, n), w) == gather_rows(w, r)


@theorem
def gather_twice(x: Tensor, r: Indices, s: Indices) -> Bool:
    (n,) = r.dims(1)
    s.dims(1)
    require((x.rank >= 1) & (0 <= r) & (r < x.shape[0]) & (0 <= s) & (s < n))
    return gather_rows(gather_rows(x, r), s) == gather_rows(x, gather_rows(r, s))


@theorem
def softmax_is_a_probability(x: Tensor, a: Int) -> Bool:
    require(x.shape[axis_of(x, a)] >= 1)
    return (softmax(x, a) > 0) & (softmax(x, a) <= 1)


@theorem
def mean_shift(x: Tensor, a: Int, c: Real) -> Bool:
    require(x.shape[axis_of(x, a)] >= 1)
    return mean_axis(x + c, a) == mean_axis(x, a) + c


@theorem
def centred_mean(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    m = mean_axis(x, 0)[()]
    return mean_axis((x - m) * 1, 0) == 0


@theorem
def one_pass_variance(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    m = mean_axis(x, 0)[()]
    return mean_axis((x - m) ** 2, 0) == mean_axis(x**2, 0) - m * m


@theorem
def mse_nonneg(x: Tensor, y: Tensor) -> Bool:
    require((x.shape == y.shape) & (x.shape >= 1))
    return (mse(x, y) >= 0) & (mse(x, y) == mse(y, x))


@theorem
def sum_mono(x: Tensor, y: Tensor, a: Int) -> Bool:
    axis_of(x, a)
    require((x.shape == y.shape) & (x <= y))
    return sum_axis(x, a) <= sum_axis(y, a)


@theorem
def where_same(p: Mask, x: Tensor) -> Bool:
    require(p.shape == x.shape)
    return ops.where(p, x, x) == x


@theorem
def telescope(f: Callable[[Int], Real], n: Nat) -> Bool:
    return sum_over(n, lambda k: f(k + 1) - f(k)) == f(n) - f(0)


@theorem
def triangle(x: Tensor) -> Bool:
    n, m = x.dims(2)
    require(n == m)
    return sum_over(n, lambda i: sum_over(i + 1, lambda j: x[i, j])) == sum_over(
        n, lambda j: sum_over(n - j, lambda t: x[j + t, j])
    )


@theorem
def sum_of_squares(n: Nat) -> Bool:
    return 6 * sum_over(n, lambda k: k * k) == (n - 1) * n * (2 * n - 1)


@theorem
def quotient_of_quotient(i: Int, a: Nat, b: Nat) -> Bool:
    require((a > 0) & (b > 0))
    return i // a // b == i // (a * b)


@theorem
def trig(x: Real) -> Bool:
    return sin(x) ** 2 + cos(x) ** 2 == 1


@theorem
def tanh_sig(x: Real) -> Bool:
    return tanh(x) == 2 / (1 + exp(-2 * x)) - 1


@theorem
def tree_sum_is_the_sum(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    return ops.tree_sum(x) == sum_axis(x, 0)


@theorem
def count_of_swapped_shapes(a: Shape, b: Shape) -> Bool:
    return numel(join(a, b)) == numel(join(b, a))


@theorem
def sums_with_kept_axes_commute(x: Tensor, a: Int, b: Int) -> Bool:
    axis_of(x, a), axis_of(x, b)
    return sum_axis_keep(sum_axis_keep(x, a), b) == sum_axis_keep(sum_axis_keep(x, b), a)


@theorem
def matmul_of_merged_batch(x: Tensor, w: Tensor) -> Bool:
    (a, b, c), (k, n) = x.dims(3), w.dims(2)
    require(k == c)
    return reshape(matmul(reshape(x, [a * b, c]), w), [a, b, n]) == matmul(x, w)


@pytest.mark.parametrize(
    "rule", [value for value in globals().values() if isinstance(value, Claim)], ids=lambda rule: rule.name
)
def test_is_proved_without_hints(rule):
    assert opsem.prove(rule).status == "proved"
