"""False claims."""

import math

from kernel_claims.formulas import (
    ceil_div,
    convolved,
    interleaved,
    layout,
    part_of,
    product_sizes,
    shuffled,
    tiled,
    weighted_mean,
)
from opsem import ops
from opsem.spec import (
    Bool,
    Int,
    Mask,
    Nat,
    Real,
    Tensor,
    cast,
    exp,
    for_all,
    max_over,
    maximum,
    minimum,
    recurse,
    require,
    sqrt,
    sum_over,
    tensor,
    theorem,
    where,
)


@theorem
def wrong_matmul_drops_its_tail(a: Tensor, b: Tensor, size: Nat) -> Bool:
    return tiled(a, b, size, lambda n: n // size) == ops.matmul(a, b)


@theorem
def wrong_matmul_drops_a_tail_of_64(a: Tensor, b: Tensor) -> Bool:
    require(a.rank == 2)
    require(a.shape[1] >= 64)
    return tiled(a, b, 64, lambda n: n // 64) == ops.matmul(a, b)


@theorem
def wrong_flash_forgets_to_rescale(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)

    def step(k, state):
        top = maximum(state[0], s[k])
        return [top, state[1] * exp(state[0] - top) + exp(s[k] - top), state[2] + exp(s[k] - top) * v[k]]

    last = recurse(n, [s[0], 0.0, 0.0], step)
    return last[2] / last[1] == wanted


@theorem
def wrong_splits_are_averaged(s: Tensor, v: Tensor, cut: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require((1 <= cut) & (cut < n))
    (_, l1, o1), (_, l2, o2) = part_of(s, v, 0, cut), part_of(s, v, cut, n - cut)
    return (o1 + o2) / (l1 + l2) == wanted


@theorem
def wrong_pixel_shuffle_swaps_its_offsets(x: Tensor, r: Nat) -> Bool:
    require((x.rank == 4) & (r >= 1))
    require(x.shape[1] % (r * r) == 0)
    y = shuffled(x, r)
    return y == tensor(y.shape, lambda i: x[i[0], (i[1] * r + i[3] % r) * r + i[2] % r, i[2] // r, i[3] // r])


@theorem
def wrong_im2col_swaps_the_window(x: Tensor, w: Tensor) -> Bool:
    y = convolved(x, w)
    (f, c, kh, kw), oh, ow = w.dims(4), y.shape[1], y.shape[2]
    columns = ops.reshape(
        tensor([c, kw, kh, oh, ow], lambda i: x[i[0], i[3] + i[2], i[4] + i[1]]), [c * kh * kw, oh * ow]
    )
    return ops.reshape(ops.matmul(ops.reshape(w, [f, c * kh * kw]), columns), [f, oh, ow]) == y


@theorem
def wrong_composing_where_it_does_not_divide(j: Nat, size: Nat, step: Nat, s: Int, t: Int) -> Bool:
    require((size >= step) & (step >= 1))
    a = size // step
    return (j * step) % size * s + (j * step) // size * t == j % a * (step * s) + j // a * t


@theorem
def wrong_maximum_pads_with_zero(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= n))
    return max_over(size, lambda j: where(j < n, x[j], 0.0)) == ops.max_axis(x, 0)[()]


@theorem
def wrong_variance_counts_the_padding(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= n))
    mean = ops.mean_axis(x, 0)[()]
    padded = sum_over(size, lambda j: (where(j < n, x[j], 0.0) - mean) ** 2)
    return padded == sum_over(n, lambda k: (x[k] - mean) ** 2)


@theorem
def wrong_rope_kinds_agree(x: Tensor, angle: Tensor) -> Bool:
    (n,), (half,) = x.dims(1), angle.dims(1)
    require(n == 2 * half)
    return interleaved(x, angle) == ops.rope(x, ops.cos(angle), ops.sin(angle))


@theorem
def wrong_heads_are_tiled(q: Tensor, k: Tensor, v: Tensor, copies: Nat) -> Bool:
    (heads, _, d), (groups, n, _), _ = q.dims(3), k.dims(3), v.dims(3)
    require((heads == copies * groups) & (groups >= 1) & (n >= 1) & (k.shape[2] == d) & (v.shape == k.shape))
    copied = ops.attention(q, ops.tile(k, [copies, 1, 1]), ops.tile(v, [copies, 1, 1]), False)
    return copied == ops.grouped_attention(q, k, v, False)


@theorem
def wrong_second_block_of_128_is_dropped(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    return sum_over(128, lambda j: where(j < n, x[j], 0.0)) == ops.sum_axis(x, 0)[()]


@theorem
def wrong_tail_of_4(x: Tensor, y: Tensor) -> Bool:
    (n,) = x.dims(1)
    require((y.shape == x.shape) & (n >= 4))
    return sum_over(n // 4, lambda t: sum_over(4, lambda j: x[4 * t + j] * y[4 * t + j])) == ops.dot(x, y)[()]


@theorem
def wrong_causal_off_by_one(q: Tensor, k: Tensor, v: Tensor) -> Bool:
    (n, d), _, _ = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape == q.shape) & (v.shape[0] == n) & (n >= 1) & (d >= 1))
    s = ops.matmul(q, ops.permute(k, [1, 0])) / sqrt(d)
    return ops.matmul(
        ops.softmax(tensor([n, n], lambda i: where(i[1] <= i[0] + 1, s[i], -math.inf)), 1), v
    ) == ops.attention(q, k, v, True)


@theorem
def wrong_eps_outside(x: Tensor, w: Tensor, eps: Real) -> Bool:
    (n,) = x.dims(1)
    require((w.shape == x.shape) & (n >= 1) & (eps > 0))
    return tensor([n], lambda i: x[i] * w[i] / (sqrt(ops.dot(x, x)[()] / n) + eps)) == ops.rms_norm(x, w, eps)


@theorem
def wrong_coalesce(j: Nat, a: Nat, b: Nat, d0: Int, d1: Int) -> Bool:
    require((a >= 1) & (b >= 1) & (j < a * b) & (d1 == b * d0))
    return layout([a, b], [d0, d1], j) == layout([a * b], [d0], j)


@theorem
def wrong_int32_offset(r: Nat, c: Nat, n: Nat) -> Bool:
    require((r < 65536) & (c < n) & (n < 65536))
    return cast(r * n + c, "int32") == r * n + c


@theorem
def wrong_rotation_sign(x: Tensor, c: Tensor, s: Tensor) -> Bool:
    (n,), (half,) = x.dims(1), c.dims(1)
    require((n == 2 * half) & (s.shape == c.shape))
    require(for_all(half, lambda j: c[j] * c[j] + s[j] * s[j] == 1))
    y = tensor(
        [n],
        lambda i: where(
            i[0] < half, x[i] * c[i] + x[i[0] + half] * s[i], x[i] * c[i[0] - half] + x[i[0] - half] * s[i[0] - half]
        ),
    )
    return ops.dot(y, y) == ops.dot(x, x)


@theorem
def wrong_max_starts_at_zero(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    return recurse(n, 0.0, lambda k, m: maximum(m, x[k])) == ops.max_axis(x, 0)[()]


@theorem
def wrong_mean_of_means(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= 1))

    def mean(t):
        return sum_over(minimum(size, n - t * size), lambda j: x[t * size + j]) / minimum(size, n - t * size)

    return sum_over(ceil_div(n, size), mean) / ceil_div(n, size) == ops.mean_axis(x, 0)[()]


@theorem
def wrong_split_k_tail(a: Tensor, b: Tensor, parts: Nat) -> Bool:
    m, k, n = product_sizes(a, b)
    require(parts >= 2)
    require(k >= parts)
    return tensor(
        [m, n],
        lambda i: sum_over(
            parts,
            lambda t: sum_over(k // parts, lambda j: a[i[0], t * (k // parts) + j] * b[t * (k // parts) + j, i[1]]),
        ),
    ) == ops.matmul(a, b)


@theorem
def wrong_heads_without_permute(x: Tensor, h: Nat) -> Bool:
    b, s, w = x.dims(3)
    require(h >= 1)
    require(w % h == 0)
    return ops.reshape(x, [b, h, s, w // h]) == ops.permute(ops.reshape(x, [b, s, h, w // h]), [0, 2, 1, 3])


@theorem
def wrong_mask_after_softmax(s: Tensor, m: Mask) -> Bool:
    (n,) = s.dims(1)
    require((m.shape == s.shape) & (n >= 1))
    require(m[0])
    return ops.softmax(tensor([n], lambda i: where(m[i], s[i], -math.inf)), 0) == tensor(
        [n], lambda i: where(m[i], ops.softmax(s, 0)[i], 0.0)
    )


@theorem
def wrong_rms_ignores_scale(x: Tensor, w: Tensor, c: Real, eps: Real) -> Bool:
    (n,) = x.dims(1)
    require((w.shape == x.shape) & (eps > 0) & (c > 0) & (n >= 1))
    return ops.rms_norm(x * c, w, eps) == ops.rms_norm(x, w, eps)


@theorem
def wrong_conv_flips(x: Tensor, w: Tensor) -> Bool:
    (_n, c, h, wd), (_f, _, p, q) = x.dims(4), w.dims(4)
    require((w.shape[1] == c) & (1 <= p) & (p <= h) & (1 <= q) & (q <= wd))
    return ops.conv2d(x, w, [1, 1], [0, 0]) == ops.conv2d(x, ops.flip(w, 3), [1, 1], [0, 0])


@theorem
def wrong_swizzle_without_min(pid: Nat, rows: Nat, cols: Nat, g: Nat) -> Bool:
    require((g >= 1) & (pid < rows * cols))
    return pid // (g * cols) * g + pid % g < rows


@theorem
def wrong_causal_blocks_skip_diagonal(s: Tensor, r: Nat, size: Nat) -> Bool:
    (n,) = s.dims(1)
    require((r < n) & (size >= 2))
    return sum_over(
        ceil_div(r, size), lambda t: sum_over(size, lambda j: where(t * size + j <= r, exp(s[t * size + j]), 0.0))
    ) == sum_over(r + 1, lambda k: exp(s[k]))


@theorem
def wrong_tiles_of_32(a: Tensor, b: Tensor) -> Bool:
    m, k, n = product_sizes(a, b)
    require((m % 32 == 0) & (n % 32 == 0) & (m >= 1) & (n >= 1) & (k >= 32))
    return tensor([m, n], lambda i: sum_over(k // 32 * 32, lambda t: a[i[0], t] * b[t, i[1]])) == ops.matmul(a, b)
