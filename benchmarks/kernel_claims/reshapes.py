"""Reshapes with many factors."""

from kernel_claims.formulas import convolved, shuffled, sum_of, transposed
from opsem import ops
from opsem.spec import (
    Bool,
    Nat,
    Tensor,
    for_all,
    require,
    sum_over,
    tensor,
    theorem,
    where,
)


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


@theorem
def space_to_depth(x: Tensor, r: Nat) -> Bool:
    n, h, w, c = x.dims(4)
    require(r >= 1)
    require((h % r == 0) & (w % r == 0))
    y = ops.reshape(
        ops.permute(ops.reshape(x, [n, h // r, r, w // r, r, c]), [0, 1, 3, 2, 4, 5]), [n, h // r, w // r, r * r * c]
    )
    return y == tensor(y.shape, lambda i: x[i[0], i[1] * r + i[3] // (r * c), i[2] * r + i[3] // c % r, i[3] % c])


@theorem
def window_partition_round_trip(x: Tensor, m: Nat) -> Bool:
    b, h, w, c = x.dims(4)
    require(m >= 1)
    require((h % m == 0) & (w % m == 0))
    y = ops.reshape(
        ops.permute(ops.reshape(x, [b, h // m, m, w // m, m, c]), [0, 1, 3, 2, 4, 5]),
        [b * (h // m) * (w // m), m * m, c],
    )
    return ops.reshape(ops.permute(ops.reshape(y, [b, h // m, w // m, m, m, c]), [0, 1, 3, 2, 4, 5]), [b, h, w, c]) == x


@theorem
def pixel_shuffle_by_two(x: Tensor) -> Bool:
    c4, h, w = x.dims(3)
    require(c4 % 4 == 0)
    y = ops.reshape(ops.permute(ops.reshape(x, [c4 // 4, 2, 2, h, w]), [0, 3, 1, 4, 2]), [c4 // 4, 2 * h, 2 * w])
    return y == tensor(y.shape, lambda i: x[4 * i[0] + 2 * (i[1] % 2) + i[2] % 2, i[1] // 2, i[2] // 2])


@theorem
def shuffle_as_formulas(x: Tensor, r: Nat, c: Nat) -> Bool:
    cc, h, w = x.dims(3)
    require((r >= 1) & (cc == c * r * r))
    up = tensor([c, h * r, w * r], lambda i: x[i[0] * r * r + i[1] % r * r + i[2] % r, i[1] // r, i[2] // r])
    return tensor(x.shape, lambda i: up[i[0] // (r * r), i[1] * r + i[0] % (r * r) // r, i[2] * r + i[0] % r]) == x


@theorem
def shuffle_keeps_the_sum(x: Tensor, r: Nat, c: Nat) -> Bool:
    cc, h, w = x.dims(3)
    require((r >= 1) & (cc == c * r * r))
    return sum_of(
        ops.reshape(ops.permute(ops.reshape(x, [c, r, r, h, w]), [0, 3, 1, 4, 2]), [c, h * r, w * r])
    ) == sum_of(x)


@theorem
def im2col_strided_padded(x: Tensor, w: Tensor, s: Nat, p: Nat) -> Bool:
    (n, c, h, wd), (f, _, kh, kw) = x.dims(4), w.dims(4)
    require((w.shape[1] == c) & (kh >= 1) & (kw >= 1) & (kh <= h + 2 * p) & (kw <= wd + 2 * p) & (s >= 1))
    oh, ow = (h + 2 * p - kh) // s + 1, (wd + 2 * p - kw) // s + 1

    def cell(i):
        r, q = i[0] // ow % oh * s + i[1] // kw % kh - p, i[0] % ow * s + i[1] % kw - p
        return where((0 <= r) & (r < h) & (0 <= q) & (q < wd), x[i[0] // (oh * ow), i[1] // (kh * kw), r, q], 0.0)

    y = ops.matmul(tensor([n * oh * ow, c * kh * kw], cell), ops.permute(ops.reshape(w, [f, c * kh * kw]), [1, 0]))
    return ops.permute(ops.reshape(y, [n, oh, ow, f]), [0, 3, 1, 2]) == ops.conv2d(x, w, [s, s], [p, p])


@theorem
def im2col_one_image(x: Tensor, w: Tensor) -> Bool:
    (h, wd), (kh, kw) = x.dims(2), w.dims(2)
    require((kh >= 1) & (kw >= 1) & (kh <= h) & (kw <= wd))
    oh, ow = h - kh + 1, wd - kw + 1
    cols = tensor([oh * ow, kh * kw], lambda i: x[i[0] // ow + i[1] // kw, i[0] % ow + i[1] % kw])
    return ops.reshape(ops.mv(cols, ops.reshape(w, [kh * kw])), [oh, ow]) == tensor(
        [oh, ow], lambda i: sum_over(kh, lambda a: sum_over(kw, lambda b: x[i[0] + a, i[1] + b] * w[a, b]))
    )


@theorem
def pointwise_conv_is_matmul(x: Tensor, w: Tensor) -> Bool:
    (n, c, h, wd), (f, _, _, _) = x.dims(4), w.dims(4)
    require((w.shape == [f, c, 1, 1]) & (h >= 1) & (wd >= 1))
    y = ops.matmul(
        ops.reshape(ops.permute(x, [0, 2, 3, 1]), [n * h * wd, c]), ops.permute(ops.reshape(w, [f, c]), [1, 0])
    )
    return ops.permute(ops.reshape(y, [n, h, wd, f]), [0, 3, 1, 2]) == ops.conv2d(x, w, [1, 1], [0, 0])


@theorem
def group_mean(x: Tensor, g: Nat) -> Bool:
    n, c, h, w = x.dims(4)
    require(g >= 1)
    require(c % g == 0)
    return ops.sum_axis(ops.reshape(x, [n, g, c // g * h * w]), 2) == tensor(
        [n, g], lambda i: sum_over([c // g, h, w], lambda k: x[i[0], i[1] * (c // g) + k[0], k[1], k[2]])
    )


@theorem
def blocked_layout(x: Tensor, b: Nat) -> Bool:
    n, c, h, w = x.dims(4)
    require(b >= 1)
    require(c % b == 0)
    y = ops.reshape(ops.permute(ops.reshape(x, [n, c // b, b, h, w]), [0, 1, 3, 4, 2]), [n * c * h * w])
    return for_all(x.shape, lambda i: y[(((i[0] * (c // b) + i[1] // b) * h + i[2]) * w + i[3]) * b + i[1] % b] == x[i])


@theorem
def depth_to_space_dcr(x: Tensor, r: Nat) -> Bool:
    n, c, h, w = x.dims(4)
    require(r >= 1)
    require(c % (r * r) == 0)
    o = c // (r * r)
    y = ops.reshape(ops.permute(ops.reshape(x, [n, r, r, o, h, w]), [0, 3, 4, 1, 5, 2]), [n, o, h * r, w * r])
    return y == tensor(y.shape, lambda i: x[i[0], (i[2] % r * r + i[3] % r) * o + i[1], i[2] // r, i[3] // r])


@theorem
def patch_embedding_is_conv(x: Tensor, w: Tensor, gh: Nat, gw: Nat) -> Bool:
    (n, c, h, wd), (f, _, p, q) = x.dims(4), w.dims(4)
    require((w.shape[1] == c) & (p >= 1) & (q >= 1) & (gh >= 1) & (gw >= 1) & (h == gh * p) & (wd == gw * q))
    cols = ops.reshape(ops.permute(ops.reshape(x, [n, c, gh, p, gw, q]), [0, 2, 4, 1, 3, 5]), [n * gh * gw, c * p * q])
    y = ops.matmul(cols, transposed(ops.reshape(w, [f, c * p * q])))
    return ops.permute(ops.reshape(y, [n, gh, gw, f]), [0, 3, 1, 2]) == ops.conv2d(x, w, [p, q], [0, 0])


@theorem
def kronecker_mv(a: Tensor, b: Tensor, x: Tensor) -> Bool:
    (m, n), (p, q) = a.dims(2), b.dims(2)
    require(x.shape == [n, q])
    kron = tensor([m * p, n * q], lambda i: a[i[0] // p, i[1] // q] * b[i[0] % p, i[1] % q])
    return ops.mv(kron, ops.reshape(x, [n * q])) == ops.reshape(ops.matmul(ops.matmul(a, x), transposed(b)), [m * p])
