"""Running sums, arg maxima, gathers and scatters, convolution and pooling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corpus.entries import FLOATS, HALVES, correct, faulty, on_rows, widened
from corpus.parts import packed, padded, tf32
from opsem import ops

THREE = "float32 float16 bfloat16"


def running(x):
    return np.cumsum(x, -1, x.dtype)


def in_blocks(block, carried=running):
    def kernel(x):
        count = -(-x.shape[-1] // block)
        whole = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * block - x.shape[-1])])
        local = running(whole.reshape(*x.shape[:-1], count, block))
        local[..., 1:, :] += carried(local[..., :-1, -1])[..., None]
        return local.reshape(whole.shape)[..., : x.shape[-1]]

    return on_rows(lambda x: kernel(x) if x.shape[-1] > block else running(x))


def doubling(x):
    x = x.copy()
    for power in range(x.shape[-1].bit_length()):
        x[..., 1 << power :] = x[..., 1 << power :] + x[..., : max(x.shape[-1] - (1 << power), 0)]
    return x


def along(kernel):
    return lambda x, axis: np.asarray(kernel(np.moveaxis(x, axis, -1)))


def by_lanes(x):
    """Each of 32 lanes keeps its own first maximum, and the lowest lane wins a tie."""
    order = np.argsort(np.arange(x.shape[-1]) % 32, kind="stable")
    return order[x[..., order].argmax(-1)]


def places(indices, axis):
    found = list(np.indices(indices.shape, sparse=True))
    found[axis] = indices
    return tuple(found)


def scatter_add(x, indices, updates, axis):
    np.add.at(x := x.copy(), places(indices, axis), updates)
    return x


def overwriting(x, indices, updates, axis):
    x = x.copy()
    x[places(indices, axis)] += updates
    return x


def windows(x, size, stride):
    return sliding_window_view(x, size, (2, 3))[:, :, :: stride[0], :: stride[1]]


def conv2d(x, w, stride, padding, mode="constant"):
    x = np.pad(x, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2], mode if x.size else "constant")
    return np.tensordot(windows(x, w.shape[2:], stride), w, ([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2)


def by_channels(x, w, stride, padding):
    parts = (conv2d(x[:, c : c + 16], w[:, c : c + 16], stride, padding) for c in range(0, min(x.shape[1], 512), 16))
    return sum(parts, conv2d(x[:, 512:], w[:, 512:], stride, padding))


def spread(shape, shares, stride, put=np.add):
    """Each window's shares, back at their places."""
    n, c, h, w, p, q = np.indices(shares.shape, sparse=True)
    index = tuple(np.broadcast_arrays(n, c, h * stride[0] + p, w * stride[1] + q))
    dx = np.zeros(shape, shares.dtype)
    put.at(dx, index, shares) if put else dx.__setitem__(index, shares)
    return dx


def conv2d_grad(put=np.add, images=None):
    def kernel(dy, x, w, stride, padding):
        (p, q), whole = padding, np.pad(x, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
        dx = spread(whole.shape, np.tensordot(dy, w, (1, 0)).transpose(0, 3, 1, 2, 4, 5), stride, put)
        dw = np.tensordot(dy[:images], windows(whole, w.shape[2:], stride)[:images], ([0, 2, 3], [0, 2, 3]))
        return dx[:, :, p : p + x.shape[2], q : q + x.shape[3]], dw

    return widened(kernel)


def max_pool2d_grad(first=True, put=np.add):
    def kernel(dy, x, size, stride):
        seen = windows(x, size, stride)
        lines = seen.reshape(*dy.shape, size[0] * size[1])
        chosen = (
            np.arange(lines.shape[-1]) == lines.argmax(-1)[..., None] if first else lines == lines.max(-1)[..., None]
        )
        return spread(x.shape, np.where(chosen, dy[..., None], 0).reshape(seen.shape), stride, put)

    return widened(kernel)


def avg_pool2d_grad(put=np.add):
    def kernel(dy, x, size, stride):
        shares = np.broadcast_to(dy[..., None, None] / (size[0] * size[1]), (*dy.shape, *size))
        return spread(x.shape, shares, stride, put)

    return widened(kernel)


def pooled(fold):
    return widened(lambda x, size, stride: fold(windows(x, size, stride)))


faulty("exclusive", ops.cumsum, "float32 int32", on_rows(lambda x: running(x) - x))
faulty("carries one block", ops.cumsum, THREE + " int64", in_blocks(1024, lambda totals: totals))
faulty("carries in half", ops.cumsum, HALVES, lambda x, axis: np.cumsum(x, axis, x.dtype))
faulty(
    "total less the rest",
    ops.cumsum,
    "float32",
    on_rows(lambda x: x.sum(-1)[..., None] + x - running(x[..., ::-1])[..., ::-1]),
)
faulty("forward, not back", ops.cumsum_grad, "float32", lambda dy, x, axis: np.cumsum(dy, axis))
faulty("last of the ties", ops.argmax, "float32 int8", along(lambda x: x.shape[-1] - 1 - x[..., ::-1].argmax(-1)))
faulty("ties by lane", ops.argmax, "float32 bfloat16", along(by_lanes))
faulty("skips NaN", ops.argmax, "float32", along(lambda x: np.where(np.isnan(x), -np.inf, x).argmax(-1)))
faulty("pads with zeros", ops.argmax, "float32", along(lambda x: padded(x, 64).argmax(-1)))
faulty("index in its own dtype", ops.argmax, "float16", along(lambda x: x.argmax(-1).astype(x.dtype).astype(int)))
faulty("index in 16 bits", ops.argmax, "float32", along(lambda x: x.argmax(-1).astype(np.uint16).astype(int)))
faulty("compares as float32", ops.argmax, "float64 int64", along(lambda x: x.astype(np.float32).argmax(-1)))
faulty("indices as contiguous", ops.gather, "float32", lambda x, i, a: np.take_along_axis(x, packed(i), a))
faulty("index in 15 bits", ops.gather, "float32", lambda x, i, a: np.take_along_axis(x, i.astype(np.int16), a))
faulty("duplicates overwrite", ops.gather_grad, "float32", lambda dy, x, i, a: overwriting(np.zeros_like(x), i, dy, a))
faulty("duplicates overwrite", ops.scatter_add, "float32 int32", overwriting)
faulty("adds in half", ops.scatter_add, HALVES, scatter_add)
faulty("x left out", ops.scatter_add, "float32", lambda x, i, u, a: scatter_add(x * (i.size == 0), i, u, a))
faulty("filters flipped", ops.conv2d, "float32", lambda x, w, s, p: conv2d(x, w[..., ::-1, ::-1], s, p))
faulty("pads with the edge", ops.conv2d, "float32 bfloat16", widened(lambda *a: conv2d(*a, mode="edge")))
faulty("one stride for both", ops.conv2d, "float32", lambda x, w, s, p: conv2d(x, w, (s[0], s[0]), p))
faulty("TF32 unannounced", ops.conv2d, "float32", lambda x, w, s, p: conv2d(tf32(x), tf32(w), s, p))
faulty(
    "drops a tail of channels",
    ops.conv2d,
    THREE,
    widened(lambda x, w, s, p: conv2d(x[:, : (c := max(32, x.shape[1] // 32 * 32))], w[:, :c], s, p)),
)
faulty("windows overwrite", ops.conv2d_grad, "float32", conv2d_grad(put=None))
faulty("first 64 images", ops.conv2d_grad, "float32 bfloat16", conv2d_grad(images=64))
faulty("starts at 0", ops.max_pool2d, "float32", pooled(lambda w: w.max((4, 5), initial=0)))
faulty("skips NaN", ops.max_pool2d, "float16", pooled(lambda w: np.fmax.reduce(w, (4, 5))))
faulty("each tie gets it all", ops.max_pool2d_grad, "float32", max_pool2d_grad(first=False))
faulty("windows overwrite", ops.max_pool2d_grad, "float32", max_pool2d_grad(put=None))
faulty("as if square", ops.avg_pool2d, "bfloat16", pooled(lambda w: w.sum((4, 5)) / w.shape[4] ** 2))
faulty("windows overwrite", ops.avg_pool2d_grad, "float16", avg_pool2d_grad(None))

correct("in blocks", ops.cumsum, FLOATS + " int8", in_blocks(64))
correct("by doubling", ops.cumsum, "float32 bfloat16", on_rows(doubling))
correct("backward", ops.cumsum_grad, THREE, widened(lambda dy, x, a: np.flip(np.cumsum(np.flip(dy, a), a), a)))
correct("NumPy's", ops.argmax, "float32 float16 int64", np.argmax)
correct("add.at", ops.scatter_add, FLOATS, widened(scatter_add))
correct("by channels", ops.conv2d, THREE, widened(by_channels))
correct("scatters", ops.conv2d_grad, "float32 bfloat16", conv2d_grad())
correct("first of the ties", ops.max_pool2d_grad, "float32 bfloat16", max_pool2d_grad())
correct("mean of means", ops.avg_pool2d, THREE, pooled(lambda w: w.mean(5).mean(4)))
correct("scatters", ops.avg_pool2d_grad, "float32 float16", avg_pool2d_grad())
