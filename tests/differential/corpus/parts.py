"""Pieces of kernels that several families use."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided


def total(x, axis):
    return np.sum(x, axis, dtype=x.dtype)


def in_order(x):
    return np.cumsum(x, -1, dtype=x.dtype)[..., -1] if x.shape[-1] else x.sum(-1)


def softmax(x, peak=None):
    weights = np.exp(x - (x.max(-1, keepdims=True) if peak is None else peak))
    return weights / weights.sum(-1, keepdims=True)


def online_softmax(x, block=64, rescales=True, guards=True):
    peak, mass = np.full((*x.shape[:-1], 1), -np.inf, x.dtype), np.zeros((*x.shape[:-1], 1), x.dtype)
    for start in range(0, x.shape[-1], block):
        part = x[..., start : start + block]
        new = np.maximum(peak, part.max(-1, keepdims=True))
        shift = np.where(np.isneginf(new), 0, new) if guards else new
        mass = mass * (np.exp(peak - shift) if rescales else 1) + np.exp(part - shift).sum(-1, keepdims=True)
        peak = new
    return np.exp(x - peak) / mass


def logsumexp(x):
    peak = np.nan_to_num(x.max(-1, keepdims=True), posinf=0, neginf=0)
    return np.log(np.exp(x - peak).sum(-1)) + peak[..., 0]


def sum_to(x, shape):
    x = total(x, tuple(range(x.ndim - len(shape))))
    return np.sum(x, tuple(k for k, size in enumerate(shape) if size == 1), x.dtype, keepdims=True)


def scattered(dy, x, rows):
    dx = np.zeros(x.shape, x.dtype)
    np.add.at(dx, rows, dy)
    return dx


def assigned(dy, x, rows):
    dx = np.zeros(x.shape, x.dtype)
    dx[rows] += dy
    return dx


def tree(x, dtype=None):
    row = x.astype(dtype or x.dtype)
    while len(row) > 1:
        row = np.concatenate([row[: len(row) - 1 : 2] + row[1::2], row[len(row) // 2 * 2 :]])
    return row[0].astype(x.dtype)


def welford(x):
    """Of blocks, merged as Chan, Golub and LeVeque do."""
    mean = squares = np.zeros((*x.shape[:-1], 1), x.dtype)
    step = max(1, x.shape[-1] // 40)
    for seen in range(0, x.shape[-1], step):
        part = x[..., seen : seen + step]
        size, centre = part.shape[-1], part.mean(-1, keepdims=True)
        delta = centre - mean
        squares = (
            squares + ((part - centre) ** 2).sum(-1, keepdims=True) + delta * delta * (seen * size / (seen + size))
        )
        mean = mean + delta * (size / (seen + size))
    return mean, squares / x.shape[-1]


def welford_norm(x, weight, eps):
    mean, variance = welford(x)
    scale = 1 / np.sqrt(variance + eps)
    return (x * scale - mean * scale) * weight


def mean(x):
    return x.sum(-1, keepdims=True) / x.shape[-1]


def attention(q, k, v, diagonal=0, through=None):
    seen = np.tri(len(q), len(k), diagonal, bool)
    weights = softmax(np.where(seen, (q / math.sqrt(q.shape[1])) @ k.T, -np.inf))
    return (weights.astype(through).astype(q.dtype) if through else weights) @ v


def erf(x):
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def tf32(x):
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def split_k(a, b, through=None):
    out = np.matmul(a[..., :0], b[..., :0, :])
    for start in range(0, a.shape[-1], 64):
        out = out + a[..., start : start + 64] @ b[..., start : start + 64, :]
        out = out.astype(through).astype(a.dtype) if through else out
    return out


def max_grad(dy, x, axis, share):
    at_peak = x == x.max(axis, keepdims=True)
    return np.expand_dims(dy, axis) * share(at_peak, axis).astype(x.dtype)


def first(at_peak, axis):
    return at_peak & (np.cumsum(at_peak, axis) == 1)


def packed(x):
    """Reads as if the tensor were contiguous. Strides that go backward or stand still are left alone."""
    return as_strided(x, x.shape, np.empty_like(x, order="C").strides) if min(x.strides, default=1) > 0 else x


def unwritten_tail(x, y):
    right = np.asarray(x + y)
    out = np.empty(right.size, right.dtype)
    done = right.size if right.size < 32 else right.size // 8 * 8
    out[:done] = right.ravel()[:done]
    return out.reshape(right.shape)


def unzeroed(indices, depth):
    out = np.empty((indices.size, depth), np.float32)
    out[np.arange(indices.size), indices.ravel()] = 1
    return out.reshape(*indices.shape, depth)


def overruns(x, y, out):
    np.add(x, y, out=out)
    if out.ndim == 1 and len(out) % 4 and out.flags.c_contiguous:
        as_strided(out, (len(out) + 1,), (out.itemsize,))[-1] = 0


def shifts_its_input(x):
    x -= x.max(-1, keepdims=True)
    return softmax(x)


def remembering():
    seen = {}
    return lambda w, x: seen.setdefault(w.shape, w.copy()) @ x


def reusing():
    buffers = {}
    return lambda g, x: np.outer(g, x, buffers.setdefault((len(g), len(x)), np.empty((len(g), len(x)), x.dtype)))


def one_hot(indices, depth):
    return (indices[..., None] == np.arange(depth)).astype(np.float32)


def rows_at(x, rows):
    return np.take(x, rows, 0)


def whole_blocks(x, block, past=0):
    return x[..., : x.shape[-1] // block * block] if x.shape[-1] > max(block, past) else x


def padded(x, block):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block * (x.shape[-1] > block))])
