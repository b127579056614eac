"""What the authors of kernels claim, with no hints. Those named `wrong_…` are false."""

import math

from opsem import ops
from opsem.spec import *  # noqa: F403

# ruff: noqa: F405


def ceil_div(n, size):
    return (n + size - 1) // size


# Reshapes with many factors


def shuffled(x, r):
    n, channels, h, w = x.dims(4)
    c = channels // (r * r)
    return ops.reshape(ops.permute(ops.reshape(x, [n, c, r, r, h, w]), [0, 1, 4, 2, 5, 3]), [n, c, h * r, w * r])


@theorem
def pixel_shuffle(x: Tensor, r: Nat, c: Nat) -> Bool:
    n, channels, h, w = x.dims(4)
    require((r >= 1) & (channels == c * r * r))
    y = ops.reshape(ops.permute(ops.reshape(x, [n, c, r, r, h, w]), [0, 1, 4, 2, 5, 3]), [n, c, h * r, w * r])
    return y == tensor(y.shape, lambda i: x[i[0], i[1] * r * r + i[2] % r * r + i[3] % r, i[2] // r, i[3] // r])


@theorem
def pixel_shuffle_by_quotient(x: Tensor, r: Nat) -> Bool:
    require((x.rank == 4) & (r >= 1))
    require(x.shape[1] % (r * r) == 0)
    y = shuffled(x, r)
    return y == tensor(y.shape, lambda i: x[i[0], (i[1] * r + i[2] % r) * r + i[3] % r, i[2] // r, i[3] // r])


@theorem
def unshuffle_undoes_shuffle(x: Tensor, r: Nat, c: Nat) -> Bool:
    channels, h, w = x.dims(3)
    require((r >= 1) & (channels == c * r * r))
    y = ops.reshape(ops.permute(ops.reshape(x, [c, r, r, h, w]), [0, 3, 1, 4, 2]), [c, h * r, w * r])
    return ops.reshape(ops.permute(ops.reshape(y, [c, h, r, w, r]), [0, 2, 4, 1, 3]), [channels, h, w]) == x


@theorem
def channel_shuffle(x: Tensor, groups: Nat, each: Nat) -> Bool:
    n, c, h, w = x.dims(4)
    require((groups >= 1) & (c == groups * each))
    y = ops.reshape(ops.permute(ops.reshape(x, [n, groups, each, h, w]), [0, 2, 1, 3, 4]), [n, c, h, w])
    return y == tensor(x.shape, lambda i: x[i[0], i[1] % groups * each + i[1] // groups, i[2], i[3]])


@theorem
def patches_of_an_image(x: Tensor, p: Nat, rows: Nat, columns: Nat) -> Bool:
    c, h, w = x.dims(3)
    require((p >= 1) & (h == rows * p) & (w == columns * p))
    y = ops.reshape(ops.permute(ops.reshape(x, [c, rows, p, columns, p]), [1, 3, 0, 2, 4]), [rows * columns, c * p * p])
    return y == tensor(
        y.shape, lambda i: x[i[1] // (p * p), i[0] // columns * p + i[1] // p % p, i[0] % columns * p + i[1] % p]
    )


@theorem
def packed_qkv(x: Tensor, heads: Nat, d: Nat) -> Bool:
    b, s, width = x.dims(3)
    require(width == 3 * heads * d)
    y = ops.permute(ops.reshape(x, [b, s, 3, heads, d]), [2, 0, 3, 1, 4])
    return y == tensor([3, b, heads, s, d], lambda i: x[i[1], i[3], (i[0] * heads + i[2]) * d + i[4]])


def convolved(x, w):
    (c, h, width), (f, _, kh, kw) = x.dims(3), w.dims(4)
    require((w.shape[1] == c) & (kh >= 1) & (kw >= 1) & (kh <= h) & (kw <= width))

    def entry(i):
        return sum_over([c, kh, kw], lambda k: w[i[0], k[0], k[1], k[2]] * x[k[0], i[1] + k[1], i[2] + k[2]])

    return tensor([f, h - kh + 1, width - kw + 1], entry)


@theorem
def im2col(x: Tensor, w: Tensor) -> Bool:
    y = convolved(x, w)
    (f, c, kh, kw), oh, ow = w.dims(4), y.shape[1], y.shape[2]
    columns = tensor(
        [c * kh * kw, oh * ow], lambda i: x[i[0] // (kh * kw), i[1] // ow + i[0] // kw % kh, i[1] % ow + i[0] % kw]
    )
    return ops.reshape(ops.matmul(ops.reshape(w, [f, c * kh * kw]), columns), [f, oh, ow]) == y


@theorem
def im2col_by_reshape(x: Tensor, w: Tensor) -> Bool:
    y = convolved(x, w)
    (f, c, kh, kw), oh, ow = w.dims(4), y.shape[1], y.shape[2]
    columns = ops.reshape(
        tensor([c, kh, kw, oh, ow], lambda i: x[i[0], i[3] + i[1], i[4] + i[2]]), [c * kh * kw, oh * ow]
    )
    return ops.reshape(ops.matmul(ops.reshape(w, [f, c * kh * kw]), columns), [f, oh, ow]) == y


@theorem
def im2col_is_conv2d(x: Tensor, w: Tensor) -> Bool:
    (n, c, h, width), (f, _, kh, kw) = x.dims(4), w.dims(4)
    require((w.shape[1] == c) & (kh >= 1) & (kw >= 1) & (kh <= h) & (kw <= width))
    oh, ow = h - kh + 1, width - kw + 1

    def entry(i):
        def term(k):
            channel, row, column = k // (kh * kw), k // kw % kh, k % kw
            return x[i[0], channel, i[2] + row, i[3] + column] * w[i[1], channel, row, column]

        return sum_over(c * kh * kw, term)

    return tensor([n, f, oh, ow], entry) == ops.conv2d(x, w, [1, 1], [0, 0])


@theorem
def sum_of_a_flat_volume(x: Tensor) -> Bool:
    a, b, c = x.dims(3)
    return ops.sum_axis(ops.reshape(x, [a * b * c]), 0)[()] == sum_over(x.shape, lambda i: x[i])


# Layouts


@theorem
def coalescing(j: Nat, a: Nat, b: Nat, stride: Int) -> Bool:
    require((a >= 1) & (j < a * b))
    return j % a * stride + j // a % b * (a * stride) == j * stride


@theorem
def coalescing_three_modes(j: Nat, a: Nat, b: Nat, c: Nat, stride: Int) -> Bool:
    require((a >= 1) & (b >= 1) & (c >= 1))
    return j % a * stride + j // a % b * a * stride + j // (a * b) % c * a * b * stride == j % (a * b * c) * stride


@theorem
def composing_with_a_stride(j: Nat, a: Nat, step: Nat, s: Int, t: Int) -> Bool:
    require((a >= 1) & (step >= 1))
    return (j * step) % (a * step) * s + (j * step) // (a * step) * t == j % a * (step * s) + j // a * t


@theorem
def composing_where_it_divides(j: Nat, size: Nat, step: Nat, s: Int, t: Int) -> Bool:
    require((size >= 1) & (step >= 1))
    require(size % step == 0)
    a = size // step
    return (j * step) % size * s + (j * step) // size * t == j % a * (step * s) + j // a * t


@theorem
def composing_past_a_mode(j: Nat, a: Nat, m: Nat, s: Int, t: Int) -> Bool:
    require((a >= 1) & (m >= 1))
    return (j * a * m) % a * s + (j * a * m) // a * t == j * m * t


@theorem
def transposed_layout_is_inverted(j: Nat, a: Nat, b: Nat) -> Bool:
    require((a >= 1) & (b >= 1) & (j < a * b))
    k = j % a * b + j // a
    return (k < a * b) & (k % b * a + k // b == j)


@theorem
def tiled_layout_is_injective(r: Nat, c: Nat, s: Nat, d: Nat, th: Nat, tw: Nat, across: Nat) -> Bool:
    require((th >= 1) & (tw >= 1) & (c < across * tw) & (d < across * tw))

    def place(row, column):
        return ((row // th * across + column // tw) * th + row % th) * tw + column % tw

    return implies(place(r, c) == place(s, d), (r == s) & (c == d))


@theorem
def grouped_program_is_in_range(pid: Nat, rows: Nat, columns: Nat, group: Nat) -> Bool:
    require((group >= 1) & (pid < rows * columns))
    first = pid // (group * columns) * group
    size = minimum(rows - first, group)
    return (first + pid % (group * columns) % size < rows) & (pid % (group * columns) // size < columns)


@theorem
def paged_cache(pool: Tensor, table: Indices, t: Nat, e: Nat) -> Bool:
    (pages, size, d), (n,) = pool.dims(3), table.dims(1)
    require((size >= 1) & (t < n * size) & (e < d) & (0 <= table) & (table < pages))
    flat = ops.reshape(pool, [pages * size * d])
    return flat[(table[t // size] * size + t % size) * d + e] == pool[table[t // size], t % size, e]


# Loops


def weighted_mean(s, v):
    (n,) = s.dims(1)
    require((v.shape == s.shape) & (n >= 1))
    return n, sum_over(n, lambda k: ops.softmax(s, 0)[k] * v[k])


def online_step(s, v):
    def step(k, state):
        top = maximum(state[0], s[k])
        old, new = exp(state[0] - top), exp(s[k] - top)
        return [top, state[1] * old + new, state[2] * old + new * v[k]]

    return step


@theorem
def flash_row(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)
    last = recurse(n, [s[0], 0.0, 0.0], online_step(s, v))
    return last[2] / last[1] == wanted


@theorem
def flash_row_from_minus_infinity(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)
    last = recurse(n, [-math.inf, 0.0, 0.0], online_step(s, v))
    return last[2] / last[1] == wanted


@theorem
def flash_row_normalised_at_each_step(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)

    def step(k, state):
        top = maximum(state[0], s[k])
        mass = state[1] * exp(state[0] - top) + exp(s[k] - top)
        return [top, mass, (state[2] * state[1] * exp(state[0] - top) + exp(s[k] - top) * v[k]) / mass]

    return recurse(n, [s[0], 0.0, 0.0], step)[2] == wanted


@theorem
def flash_row_after_its_first_key(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)
    last = recurse(n - 1, [s[0], 1.0, v[0]], lambda k, state: online_step(s, v)(k + 1, state))
    return last[2] / last[1] == wanted


def block_step(score, value, size, n=None):
    def step(t, state):
        def lane(j, term, other):
            return term(t * size + j) if n is None else where(t * size + j < n, term(t * size + j), other)

        top = maximum(state[0], max_over(size, lambda j: lane(j, score, -math.inf)))
        old = exp(state[0] - top)
        mass = sum_over(size, lambda j: exp(lane(j, score, -math.inf) - top))
        part = sum_over(size, lambda j: exp(lane(j, score, -math.inf) - top) * lane(j, value, 0.0))
        return [top, state[1] * old + mass, state[2] * old + part]

    return step


@theorem
def flash_in_blocks(s: Tensor, v: Tensor, blocks: Nat, size: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require(n == blocks * size)
    last = recurse(blocks, [s[0], 0.0, 0.0], block_step(s.__getitem__, v.__getitem__, size))
    return last[2] / last[1] == wanted


@theorem
def flash_in_masked_blocks(s: Tensor, v: Tensor, size: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require(size >= 1)
    last = recurse(ceil_div(n, size), [-math.inf, 0.0, 0.0], block_step(s.__getitem__, v.__getitem__, size, n))
    return last[2] / last[1] == wanted


@theorem
def flash_is_attention(q: Tensor, k: Tensor, v: Tensor, scale: Real) -> Bool:
    (m, d), (n, _), (_, e) = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape[1] == d) & (v.shape[0] == n) & (n >= 1))

    def entry(i):
        s = sequence(n, lambda t: sum_over(d, lambda c: q[i[0], c] * k[t, c]) * scale)
        last = recurse(n, [s[0], 0.0, 0.0], online_step(s, sequence(n, lambda t: v[t, i[1]])))
        return last[2] / last[1]

    return tensor([m, e], entry) == ops.attention(q, k, v, False, scale=scale)


@theorem
def online_logsumexp(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    last = recurse(n, [x[0], 0.0, 0.0], online_step(x, x))
    return last[0] + log(last[1]) == ops.logsumexp(x, 0)[()]


@theorem
def online_softmax_in_blocks(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= 1))
    last = recurse(ceil_div(n, size), [-math.inf, 0.0, 0.0], block_step(x.__getitem__, x.__getitem__, size, n))
    return tensor([n], lambda i: exp(x[i] - last[0]) / last[1]) == ops.softmax(x, 0)


def in_lanes(n, size, term):
    """A total for each lane, added up at the end."""

    def lane(j):
        return recurse(ceil_div(n, size), 0.0, lambda t, acc: acc + where(t * size + j < n, term(t * size + j), 0.0))

    return sum_over(size, lane)


@theorem
def layer_norm_in_blocks(x: Tensor, w: Tensor, b: Tensor, eps: Real, size: Nat) -> Bool:
    (rows, n), _, _ = x.dims(2), w.dims(1), b.dims(1)
    require((w.shape[0] == n) & (b.shape[0] == n) & (n >= 1) & (size >= 1) & (eps > 0))

    def entry(i):
        mean = in_lanes(n, size, lambda k: x[i[0], k]) / n
        variance = in_lanes(n, size, lambda k: (x[i[0], k] - mean) * (x[i[0], k] - mean)) / n
        return (x[i] - mean) * (1 / sqrt(variance + eps)) * w[i[1]] + b[i[1]]

    return tensor([rows, n], entry) == ops.layer_norm(x, w, b, eps)


@theorem
def rms_norm_in_blocks_of_128(x: Tensor, w: Tensor, eps: Real) -> Bool:
    (rows, n), _ = x.dims(2), w.dims(1)
    require((w.shape[0] == n) & (n >= 1) & (eps > 0))

    def entry(i):
        return x[i] / sqrt(in_lanes(n, 128, lambda k: x[i[0], k] * x[i[0], k]) / n + eps) * w[i[1]]

    return tensor([rows, n], entry) == ops.rms_norm(x, w, eps)


def tiled(a, b, size, blocks):
    (m, n), (_, p) = a.dims(2), b.dims(2)
    require((b.shape[0] == n) & (size >= 1))

    def entry(i):
        def tile(t):
            return sum_over(size, lambda j: where(t * size + j < n, a[i[0], t * size + j] * b[t * size + j, i[1]], 0))

        return recurse(blocks(n), 0.0, lambda t, acc: acc + tile(t))

    return tensor([m, p], entry)


@theorem
def tiled_matmul(a: Tensor, b: Tensor, size: Nat) -> Bool:
    return tiled(a, b, size, lambda n: ceil_div(n, size)) == ops.matmul(a, b)


@theorem
def maximum_in_blocks(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= 1))
    last = recurse(ceil_div(n, size), [-math.inf, 0.0, 0.0], block_step(x.__getitem__, x.__getitem__, size, n))
    return last[0] == ops.max_axis(x, 0)[()]


@theorem
def running_mean(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    return recurse(n, 0.0, lambda k, mean: mean + (x[k] - mean) / (k + 1)) == ops.mean_axis(x, 0)[()]


@theorem
def kahan_sum(x: Tensor) -> Bool:
    (n,) = x.dims(1)

    def step(k, state):
        y = x[k] - state[1]
        return [state[0] + y, (state[0] + y - state[0]) - y]

    return recurse(n, [0.0, 0.0], step)[0] == ops.sum_axis(x, 0)[()]


# Keys that are split


def part_of(s, v, start, size):
    top = max_over(size, lambda k: s[start + k])
    mass = sum_over(size, lambda k: exp(s[start + k] - top))
    return top, mass, sum_over(size, lambda k: exp(s[start + k] - top) * v[start + k])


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


# Rotations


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


def interleaved(x, angle):
    def entry(i):
        k, turn = i[0], angle[i[0] // 2]
        return where(k % 2 == 0, x[k] * cos(turn) - x[k + 1] * sin(turn), x[k] * cos(turn) + x[k - 1] * sin(turn))

    return tensor(x.shape, entry)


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


# False claims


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
