"""The formulas that claims on several subjects share."""

from opsem import ops
from opsem.spec import cos, exp, max_over, recurse, require, sin, sum_over, tensor, where


def ceil_div(n, size):
    return (n + size - 1) // size


def sum_of(x):
    return sum_over(x.shape, lambda i: x[i])


def by_softmax(s, v):
    (n,) = s.dims(1)
    require((v.shape == s.shape) & (n >= 1))
    return n, ops.dot(ops.softmax(s, 0), v)[()]


def shuffled(x, r):
    n, channels, h, w = x.dims(4)
    c = channels // (r * r)
    return ops.reshape(ops.permute(ops.reshape(x, [n, c, r, r, h, w]), [0, 1, 4, 2, 5, 3]), [n, c, h * r, w * r])


def convolved(x, w):
    (c, h, width), (f, _, kh, kw) = x.dims(3), w.dims(4)
    require((w.shape[1] == c) & (kh >= 1) & (kw >= 1) & (kh <= h) & (kw <= width))

    def entry(i):
        return sum_over([c, kh, kw], lambda k: w[i[0], k[0], k[1], k[2]] * x[k[0], i[1] + k[1], i[2] + k[2]])

    return tensor([f, h - kh + 1, width - kw + 1], entry)


def layout(shape, stride, j):
    out = 0
    for s, d in zip(shape, stride, strict=True):
        out, j = out + j % s * d, j // s
    return out


def weighted_mean(s, v):
    (n,) = s.dims(1)
    require((v.shape == s.shape) & (n >= 1))
    return n, sum_over(n, lambda k: ops.softmax(s, 0)[k] * v[k])


def tiled(a, b, size, blocks):
    (m, n), (_, p) = a.dims(2), b.dims(2)
    require((b.shape[0] == n) & (size >= 1))

    def entry(i):
        def tile(t):
            return sum_over(size, lambda j: where(t * size + j < n, a[i[0], t * size + j] * b[t * size + j, i[1]], 0))

        return recurse(blocks(n), 0.0, lambda t, acc: acc + tile(t))

    return tensor([m, p], entry)


def part_of(s, v, start, size):
    top = max_over(size, lambda k: s[start + k])
    mass = sum_over(size, lambda k: exp(s[start + k] - top))
    return top, mass, sum_over(size, lambda k: exp(s[start + k] - top) * v[start + k])


def interleaved(x, angle):
    def entry(i):
        k, turn = i[0], angle[i[0] // 2]
        return where(k % 2 == 0, x[k] * cos(turn) - x[k + 1] * sin(turn), x[k] * cos(turn) + x[k - 1] * sin(turn))

    return tensor(x.shape, entry)


def transposed(x):
    return ops.permute(x, [1, 0])


def product_sizes(a, b):
    (m, k), (_, n) = a.dims(2), b.dims(2)
    require(b.shape[0] == k)
    return m, k, n
