"""What an expert in NumPy would write for each operator and gradient. No result is a view of an argument."""

import math

import numpy as np
from kernel_cases import SPELT, assigned, box, ends, on_arrays, spaced
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from opsem.differential.bindings import function_for, own_kernels
from opsem.reference.dtypes import accepted_dtypes

BOUND = {name: function_for(name, "numpy") for name in (*own_kernels("numpy"), *SPELT)}


def prepared(case, stored):
    """The call to time."""
    kernel, args = globals().get(case.name) or KERNELS.get(case.name), on_arrays(case.viewed, stored)
    widens_itself = case.name.startswith("quantize")
    if not case.dtype.endswith("16") or widens_itself or bool in accepted_dtypes(case.op.trace()):
        return lambda: kernel(*args)

    def converted(value, old, new):
        return on_arrays(lambda x: x.astype(new) if x.dtype == old else x, value)

    # NumPy has no arithmetic in half precision to speak of, and would accumulate in it.
    return lambda: converted(kernel(*converted(args, case.dtype, "float32")), "float32", case.dtype)


def _copies(pieces):
    return [piece.copy("K") for piece in pieces]


def _zeros(x):
    return np.zeros(x.shape, x.dtype)


def _summed(fresh, shape):
    """A temporary summed to a shape."""
    return fresh if fresh.shape == shape else sum_to(fresh, shape)


def sum_to(x, shape):
    if x.shape == shape:
        return x.copy("K")
    lead = x.ndim - len(shape)
    return x.sum((*range(lead), *[lead + k for k, n in enumerate(shape) if n == 1]), x.dtype).reshape(shape)


def broadcast_to(x, shape):
    return assigned(np.empty(shape, x.dtype), ..., x)


def div_grad(dy, x, y):
    dx = dy / y
    return dx, -_summed(dx * x, y.shape) / y


def maximum_grad(dy, x, y):
    dx = dy * (x >= y)
    dx[x == y] *= 0.5
    return dx, _summed(dy - dx, y.shape)


def max_axis_grad(dy, x, axis):
    ties = x == x.max(axis, keepdims=True)
    return ties * np.expand_dims(dy / ties.sum(axis, x.dtype), axis)


def tree_sum(x):
    while len(x) > 1:
        pairs = x[:-1:2] + x[1::2]
        x = np.append(pairs, x[-1]) if len(x) % 2 else pairs
    return x[0]


def mse(x, target):
    difference = (x - target).ravel("K")
    return difference @ difference / x.size


def mse_grad(dy, x, target):
    dx = x - target
    dx *= 2 * dy / x.size
    return dx, -dx


def frob(a, b):
    return a.ravel("K") @ b.ravel("K") if a.flags.forc else np.einsum("ij,ij", a, b)


def place_grad(dy, x, update, start):
    inside = box(start, ends(start, update.shape))
    return assigned(dy.copy("K"), inside, 0), dy[inside].copy("K")


def pad(x, before, after, between, value):
    shape = [a + n + (n - 1) * b + c for n, a, b, c in zip(x.shape, before, between, after, strict=True)]
    return assigned(np.full(shape, value, x.dtype), spaced(x, before, between), x)


def tile_grad(dy, x, reps):
    return dy.reshape([n for pair in zip(reps, x.shape, strict=True) for n in pair]).sum((*range(0, 2 * x.ndim, 2),))


def gather_rows_grad(dy, x, rows):
    dx, width = _zeros(x), x[0].size
    if width >= 256:  # ufunc.at is only fast on vectors
        for row, source in zip(rows.tolist(), dy, strict=True):
            dx[row] += source
    else:
        np.add.at(dx.reshape(-1), (rows[:, None] * width + np.arange(width)).ravel(), dy.ravel())
    return dx


def copy_rows_to_tensor_grad(dy, x, rows, row):
    listed = np.flatnonzero(assigned(np.zeros(len(x), bool), rows, True))
    return assigned(dy.copy("K"), listed, 0), dy.take(listed, 0).sum(0)


def _kept(x, lengths):
    """Which cells of the padded pieces, and of x, hold an element."""
    return np.arange(lengths.max()) < lengths[..., None], np.arange(x.shape[1]) < lengths.sum(1, keepdims=True)


def split_padded(x, lengths):
    padded, used = _kept(x, lengths)
    return assigned(np.zeros(padded.shape, x.dtype), padded, x[used])


def split_padded_grad(dy, x, lengths):
    padded, used = _kept(x, lengths)
    return assigned(_zeros(x), used, dy[padded])


def _order(ids):
    return ids.astype(np.uint8).argsort(kind="stable")  # narrow keys get a radix sort


def partition_by(ids, values, shards):
    return np.split(values.take(_order(ids), 0), np.bincount(ids, minlength=shards).cumsum()[:-1])


def _merged(ids, parts):
    joined = np.concatenate(parts)
    return assigned(np.empty_like(joined), _order(ids), joined)


def lengths_partition(lengths, keys, values, shards):
    ids, count = keys % shards, len(lengths)
    counts = np.bincount(ids * count + np.repeat(np.arange(count), lengths), minlength=shards * count)
    return list(counts.reshape(shards, count)), partition_by(ids, values, shards)


def one_hot(indices, depth, weights=1, dtype=np.float32):
    out = np.zeros((*indices.shape, depth), dtype)
    out.reshape(-1, depth)[np.arange(indices.size), indices.ravel()] = weights
    return out


def batch_bucket_one_hot(x, lengths, boundaries):
    out, rows, start = np.zeros((len(x), len(boundaries) + len(lengths)), x.dtype), np.arange(len(x)), 0
    for column, length in enumerate(lengths.tolist()):
        own = boundaries[start : start + length]
        out[rows, start + column + (own.searchsorted(x[:, column]) + own.searchsorted(x[:, column], "right")) // 2] = 1
        start += length
    return out


def segment_one_hot(lengths, indices, depth):
    segments = np.repeat(np.arange(len(lengths)), lengths)
    return assigned(np.zeros((len(lengths), depth), np.float32), (segments, indices), 1)


def padded_segment_one_hot(indices, ids, depth):
    counts = np.bincount(ids)
    places = np.arange(len(ids)) - (counts.cumsum() - counts)[ids]
    return assigned(np.zeros((len(counts), counts.max(), depth), np.float32), (ids, places, indices), 1)


def softmax(x, axis):
    y = x - x.max(axis, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y


def _through_softmax(dy, y, axis):
    dx = dy - np.vecdot(dy, y, axis=axis, keepdims=True) if axis == -1 else dy - (dy * y).sum(axis, keepdims=True)
    dx *= y
    return dx


def log_softmax(x, axis):
    y = x - x.max(axis, keepdims=True)
    y -= np.log(np.exp(y).sum(axis, keepdims=True))
    return y


def logsumexp(x, axis):
    peak = x.max(axis, keepdims=True)
    y = x - peak
    return np.log(np.exp(y, out=y).sum(axis)) + peak.squeeze(axis)


def cross_entropy_grad(dy, x, labels):
    dx = softmax(x, 1)
    dx[np.arange(len(x)), labels] -= 1
    dx *= dy / len(x)
    return dx


def _inverse_rms(x, eps):
    return 1 / np.sqrt(np.vecdot(x, x, keepdims=True) / x.shape[-1] + eps)


def rms_norm(x, weight, eps):
    y = x * _inverse_rms(x, eps)
    y *= weight
    return y


def layer_norm(x, weight, bias, eps):
    y = x - x.mean(-1, keepdims=True)
    y *= _inverse_rms(y, eps)
    y *= weight
    y += bias
    return y


def rms_norm_grad(dy, x, weight, eps):
    scale = _inverse_rms(x, eps)
    normal, dx = x * scale, dy * weight
    dweight = np.einsum("ij,ij->j", dy.reshape(-1, len(weight)), normal.reshape(-1, len(weight)))
    normal *= np.vecdot(dx, normal, keepdims=True) / len(weight)
    dx -= normal
    dx *= scale
    return dx, dweight


def layer_norm_grad(dy, x, weight, bias, eps):
    dx, dweight = rms_norm_grad(dy, x - x.mean(-1, keepdims=True), weight, eps)
    dx -= dx.mean(-1, keepdims=True)
    return dx, dweight, sum_to(dy, bias.shape)


def _weights(q, k, causal):
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT
    if causal:
        scores += np.triu(np.full(scores.shape[-2:], -np.inf, q.dtype), 1)
    return softmax(scores, -1)


def attention(q, k, v, causal):
    return _weights(q, k, causal) @ v


def attention_grad(dy, q, k, v, causal):
    weights = _weights(q, k, causal)
    dscores, scale = _through_softmax(dy @ v.mT, weights, -1), 1 / math.sqrt(q.shape[-1])
    return dscores @ k * scale, dscores.mT @ q * scale, weights.mT @ dy


def _grouped(k, *arrays):
    return [x.reshape(*k.shape[:2], -1, *x.shape[2:]) for x in arrays]


def grouped_attention_grad(dy, q, k, v, causal):
    dq, dk, dv = attention_grad(*_grouped(k, dy, q, k, v), causal)
    return dq.reshape(q.shape), dk.sum(2), dv.sum(2)


def rope(x, cos, sin):
    a, b = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rope_grad(dy, x, cos, sin):
    half = cos.shape[-1]
    a, b, da, db = x[..., :half], x[..., half:], dy[..., :half], dy[..., half:]
    return rope(dy, cos, -sin), _summed(da * a + db * b, cos.shape), _summed(db * a - da * b, sin.shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu_grad(dy, x):
    s = sigmoid(x)
    return dy * s * (1 + x * (1 - s))


def swiglu_grad(dy, a, b):
    s = sigmoid(a)
    gated = dy * s
    return gated * b * (1 + a * (1 - s)), gated * a


def scatter_add(x, indices, updates, axis, is_fresh=False):
    out, places = x if is_fresh else x.copy(), list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    offsets = sum(place * (stride // out.itemsize) for place, stride in zip(places, out.strides, strict=True))
    np.add.at(out.reshape(-1), offsets.ravel(), updates.ravel())
    return out


def _taps(x, size, stride):
    """For each place in the window, the view of x that it meets."""
    height, width = x.shape[2] - size[0] + 1, x.shape[3] - size[1] + 1
    return [x[..., i : i + height : stride[0], j : j + width : stride[1]] for i, j in np.ndindex(size)]


def _pooled(fold, x, size, stride):
    first, second, *others = _taps(x, size, stride)
    out = fold(first, second)
    for tap in others:
        fold(out, tap, out=out)
    return out


def _spread(x, size, stride, shares):
    dx = _zeros(x)
    for tap, share in zip(_taps(dx, size, stride), shares, strict=True):
        tap += share
    return dx


def max_pool2d_grad(dy, x, size, stride):
    peak = _pooled(np.maximum, x, size, stride)
    return _spread(x, size, stride, (dy * (tap == peak) for tap in _taps(x, size, stride)))


def _columns(x, w, stride, padding):
    padded = np.pad(x, [(0, 0), (0, 0), *[(n, n) for n in padding]])
    windows = sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, :: stride[0], :: stride[1]]
    return padded, windows.transpose(0, 1, 4, 5, 2, 3).reshape(len(x), w[0].size, -1), windows.shape[2:4]


def conv2d(x, w, stride, padding):
    _, columns, shape = _columns(x, w, stride, padding)
    return (w.reshape(len(w), -1) @ columns).reshape(len(x), len(w), *shape)


def conv2d_grad(dy, x, w, stride, padding):
    (padded, columns, shape), flat = _columns(x, w, stride, padding), dy.reshape(len(x), len(w), -1)
    shares = (w.reshape(len(w), -1).T @ flat).reshape(*x.shape[:2], -1, *shape)
    dx = _spread(padded, w.shape[2:], stride, np.moveaxis(shares, 2, 0))
    inside = box((0, 0, *padding), ends((0, 0, *padding), x.shape))
    return dx[inside], (flat @ columns.mT).sum(0).reshape(w.shape)


def _attended(q, k, v, is_hidden=False):
    """One sequence, as [tokens, heads, width]."""
    grouped = q.reshape(len(q), k.shape[1], q.shape[1] // k.shape[1], q.shape[2]).transpose(1, 2, 0, 3)
    scores = np.where(is_hidden, -np.inf, grouped @ k.transpose(1, 2, 0)[:, None] / math.sqrt(q.shape[2]))
    return (softmax(scores, -1) @ v.swapaxes(0, 1)[:, None]).transpose(2, 0, 1, 3).reshape(q.shape)


def varlen_attention(q, k, v, starts, _, causal):
    sequences = zip(*[np.split(each, starts[1:-1]) for each in (q, k, v)], strict=True)
    return np.concatenate(
        [_attended(q, k, v, causal and ~np.tri(len(q), dtype=bool)) for q, k, v in sequences if len(q)]
    )


def paged_attention(q, k_cache, v_cache, table, lengths):
    def tokens(cache, b):
        return cache[table[b, : -(-lengths[b] // cache.shape[1])]].reshape(-1, *cache.shape[2:])[: lengths[b]]

    return np.concatenate([_attended(q[b : b + 1], tokens(k_cache, b), tokens(v_cache, b)) for b in range(len(q))])


def grouped_matmul(x, w, sizes):
    return np.concatenate([*map(np.matmul, np.split(x, sizes.cumsum()[:-1]), w, strict=True)])


def grouped_matmul_grad(dy, x, w, sizes):
    groups = zip(*[np.split(each, sizes.cumsum()[:-1]) for each in (x, dy)], strict=True)
    return grouped_matmul(dy, w.mT, sizes), np.stack([rows.T @ own for rows, own in groups])


KERNELS = {
    **BOUND,
    "broadcast_to_grad": lambda dy, x, shape: sum_to(dy, x.shape),
    "sum_to_grad": lambda dy, x, shape: broadcast_to(dy, x.shape),
    "add_grad": lambda dy, x, y: (dy.copy("K"), sum_to(dy, y.shape)),
    "sub_grad": lambda dy, x, y: (dy.copy("K"), -dy if dy.shape == y.shape else -sum_to(dy, y.shape)),
    "mul_grad": lambda dy, x, y: (dy * y, _summed(dy * x, y.shape)),
    "where_grad": lambda dy, mask, x, y: (np.where(mask, dy, 0), _summed(np.where(mask, 0, dy), y.shape)),
    "sum_axis": lambda x, axis: x.sum(axis, x.dtype),
    "sum_axis_keep": lambda x, axis: x.sum(axis, x.dtype, keepdims=True),
    "sum_axis_grad": lambda dy, x, axis: broadcast_to(np.expand_dims(dy, axis), x.shape),
    "sum_axis_keep_grad": lambda dy, x, axis: broadcast_to(dy, x.shape),
    "mean_axis_grad": lambda dy, x, axis: broadcast_to(np.expand_dims(dy / x.shape[axis], axis), x.shape),
    "tree_sum_grad": lambda dy, x: broadcast_to(dy, x.shape),
    "reshape": lambda x, shape: x.copy().reshape(shape),
    "reshape_grad": lambda dy, x, shape: dy.copy().reshape(x.shape),
    "permute": lambda x, perm: x.transpose(perm).copy(),
    "permute_grad": lambda dy, x, perm: dy.transpose([*map(perm.index, range(x.ndim))]).copy(),
    "flip": lambda x, axis: np.flip(x, axis).copy("K"),
    "flip_grad": lambda dy, x, axis: np.flip(dy, axis).copy("K"),
    "window": lambda x, start, size: x[box(start, ends(start, size))].copy("K"),
    "place": lambda x, update, start: assigned(x.copy("K"), box(start, ends(start, update.shape)), update),
    "window_grad": lambda dy, x, start, size: assigned(_zeros(x), box(start, ends(start, size)), dy),
    "concat_grad": lambda dy, x, y, axis: tuple(_copies(np.split(dy, [x.shape[axis]], axis))),
    "strided_slice": lambda x, *slices: x[box(*slices)].copy("K"),
    "strided_slice_grad": lambda dy, x, *slices: assigned(_zeros(x), box(*slices), dy),
    "pad_grad": lambda dy, x, before, after, between, value: dy[spaced(x, before, between)].copy("K"),
    "dot_grad": lambda dy, x, y: (dy * y, dy * x),
    "frob_grad": lambda dy, a, b: (dy * b, dy * a),
    "mv_grad": lambda dy, w, x: (dy[:, None] * x, dy @ w),
    "mtv_grad": lambda dy, w, g: (g[:, None] * dy, w @ dy),
    "outer_grad": lambda dy, g, x: (dy @ x, g @ dy),
    "matmul_grad": lambda dy, a, b: (dy @ b.T, a.reshape(-1, len(b)).T @ dy.reshape(-1, b.shape[1])),
    "cross_entropy": lambda x, labels: (logsumexp(x, 1) - x[np.arange(len(x)), labels]).mean(),
    "copy_rows_to_tensor": lambda x, rows, row: assigned(x.copy("K"), rows, row),
    "identity_grad": lambda dy, x: dy.copy("K"),
    "split": lambda x, lengths, axis: _copies(np.split(x, lengths.cumsum()[:-1], axis)),
    "split_equal": lambda x, parts, axis: _copies(np.split(x, parts, axis)),
    "split_every": lambda x, length, axis: _copies(np.split(x, range(length, x.shape[axis], length), axis)),
    **dict.fromkeys(
        ["split_grad", "split_equal_grad", "split_every_grad"], lambda dy, x, _, axis: np.concatenate(dy, axis)
    ),
    "partition": lambda keys, values, shards: partition_by(keys % shards, values, shards),
    "partition_by_grad": lambda dy, ids, values, shards: _merged(ids, dy),
    "partition_grad": lambda dy, keys, values, shards: _merged(keys % shards, dy),
    "lengths_partition_grad": lambda dy, lengths, keys, values, shards: _merged(keys % shards, dy),
    "gather_by_key": lambda keys, parts: _merged(keys % len(parts), parts),
    "gather_by_key_grad": lambda dy, keys, parts: partition_by(keys % len(parts), dy, len(parts)),
    "weighted_one_hot": lambda indices, weights, depth: one_hot(indices, depth, weights.ravel(), weights.dtype),
    "weighted_one_hot_grad": lambda dy, indices, *_: np.take_along_axis(dy, indices[..., None], -1)[..., 0],
    "batch_one_hot": lambda x, lengths, values: (np.repeat(x, lengths, 1) == values).astype(x.dtype),
    "sequence_one_hot": lambda indices, lengths, depth: one_hot(indices, depth),
    "softmax_grad": lambda dy, x, axis: _through_softmax(dy, softmax(x, axis), axis),
    "log_softmax_grad": lambda dy, x, axis: dy - softmax(x, axis) * dy.sum(axis, keepdims=True),
    "logsumexp_grad": lambda dy, x, axis: softmax(x, axis) * np.expand_dims(dy, axis),
    "tempered_softmax": lambda x, t, axis: softmax(x / t, axis),
    "tempered_softmax_grad": lambda dy, x, t, axis: _through_softmax(dy, softmax(x / t, axis), axis) / t,
    "grouped_attention": lambda q, k, v, causal: attention(*_grouped(k, q, k, v), causal).reshape(q.shape),
    "swiglu": lambda a, b: a * b / (1 + np.exp(-a)),
    "cumsum_grad": lambda dy, x, axis: np.flip(np.flip(dy, axis).cumsum(axis), axis),
    "gather_grad": lambda dy, x, indices, axis: scatter_add(_zeros(x), indices, dy, axis, is_fresh=True),
    "scatter_add_grad": lambda dy, x, indices, updates, axis: (dy.copy("K"), np.take_along_axis(dy, indices, axis)),
    "max_pool2d": lambda x, size, stride: _pooled(np.maximum, x, size, stride),
    "avg_pool2d": lambda x, size, stride: _pooled(np.add, x, size, stride) / math.prod(size),
    "avg_pool2d_grad": lambda dy, x, size, stride: _spread(x, size, stride, [dy / math.prod(size)] * math.prod(size)),
    "relu": lambda x: np.maximum(x, 0),
    "relu_grad": lambda dy, x: dy * (x > 0),
    "exp_grad": lambda dy, x: np.exp(x) * dy,
    "log_grad": np.divide,
    "sqrt_grad": lambda dy, x: dy / np.sqrt(x) * 0.5,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rsqrt_grad": lambda dy, x: dy / (np.sqrt(x) * x) * -0.5,
    "sin_grad": lambda dy, x: np.cos(x) * dy,
    "cos_grad": lambda dy, x: -np.sin(x) * dy,
    "tanh_grad": lambda dy, x: (1 - np.tanh(x) ** 2) * dy,
    "sigmoid_grad": lambda dy, x: (1 - (s := sigmoid(x))) * s * dy,
    "gelu": lambda x: special.ndtr(x) * x,
    "gelu_grad": lambda dy, x: (np.exp(x * x * -0.5) * x / math.sqrt(2 * math.pi) + special.ndtr(x)) * dy,
    "silu": lambda x: x / (1 + np.exp(-x)),
}
