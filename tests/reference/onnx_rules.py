"""Each ONNX operator that the catalogue can express. A rule works out shapes and axes; only opsem touches elements."""

import math
from functools import partial, reduce

import numpy as np

import opsem
from opsem import ops


class Outside(Exception):
    """A node asks for something that no operator of ours means."""


def need(condition, reason):
    if not condition:
        raise Outside(reason)


class Catalogue:
    """`our.tile(x, reps)` evaluates, and notes that tile was used."""

    def __init__(self):
        self.used = set()

    def __getattr__(self, name):
        def evaluate(*args, **options):
            self.used.add(name)
            return opsem.evaluate(getattr(ops, name), *args, **options)

        return evaluate


our = Catalogue()


def _merged(x, axis):
    """The axes from this one on, as one."""
    return our.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


def _slice_of(x, axis, start, stop, step=1):
    def others(value, rest):
        return [value if k == axis % x.ndim else each for k, each in enumerate(rest)]

    return our.strided_slice(x, others(start, [0] * x.ndim), others(stop, x.shape), others(step, [1] * x.ndim))


def _reduction(name):
    def rule(x, given=None, axes=None, keepdims=1, noop_with_empty_axes=0):
        listed = axes or ([] if given is None else given.tolist())
        chosen = {k % x.ndim for k in listed} or set(() if noop_with_empty_axes else range(x.ndim))
        kept = [1 if k in chosen else n for k, n in enumerate(x.shape)]
        x = reduce(getattr(our, name), sorted(chosen, reverse=True), x)
        return our.reshape(x, kept) if keepdims else x

    return rule


def _argmax(x, axis=0, keepdims=1, select_last_index=0):
    found = (
        our.sub(x.shape[axis] - 1, our.argmax(our.flip(x, axis), axis)) if select_last_index else our.argmax(x, axis)
    )
    return _unsqueeze(found, np.array([axis])) if keepdims else found


def _reshape(x, shape, allowzero=0):
    sizes = [x.shape[k] if n == 0 and not allowzero else n for k, n in enumerate(shape.tolist())]
    return our.reshape(x, [x.size // -math.prod(sizes) if n == -1 else n for n in sizes])


def _unsqueeze(x, axes):
    return our.reshape(x, np.expand_dims(x, axes.tolist()).shape)


def _slice(x, starts, stops, axes=None, steps=None):
    for k, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        taken = range(x.shape[axis])[starts[k] : stops[k] : 1 if steps is None else steps[k]]
        if taken.step < 0:
            x, last = our.flip(x, axis), x.shape[axis] - 1
            taken = range(last - taken.start, last - taken.stop, -taken.step)
        x = _slice_of(x, axis, taken.start, max(taken.start, taken.stop), taken.step)
    return x


def _pad(x, pads, value=None, axes=None, mode="constant"):
    need(mode == "constant", "padding that copies elements")
    margins = np.zeros((2, x.ndim), int)
    margins[:, slice(None) if axes is None else axes] = pads.reshape(2, -1)
    padded = our.pad(x, *margins.clip(0).tolist(), [0] * x.ndim, 0 if value is None else value.item())
    return our.window(padded, (-margins[0]).clip(0).tolist(), (x.shape + margins.sum(0)).tolist())


def _split(x, lengths=None, axis=0, num_outputs=None, *, outputs):
    if lengths is not None:
        return tuple(our.split(x, lengths, axis))
    if x.shape[axis] % outputs:
        return tuple(our.split_every(x, -(-x.shape[axis] // outputs), axis))
    return tuple(our.split_equal(x, outputs, axis))


def _split_to_sequence(x, lengths=None, axis=0, keepdims=1):
    if lengths is not None:
        return our.split(x, lengths, axis) if lengths.ndim else our.split_every(x, lengths.item(), axis)
    return [piece if keepdims else our.sum_axis(piece, axis) for piece in our.split_every(x, 1, axis)]


def _moved(x, source, target):
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return our.permute(x, order)


def _gather(x, indices, axis=0):
    axis %= x.ndim
    rows = _moved(our.gather_rows(_moved(x, axis, 0), _merged(indices, 0)), 0, axis)
    return our.reshape(rows, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _scatter_elements(x, indices, updates, axis=0, reduction="none"):
    need(reduction == "add", "a scatter that does not add")
    return our.scatter_add(x, indices, updates, axis)


def _one_hot(indices, depth, values, axis=-1):
    need(np.array_equal(indices, indices.astype(int)), "indices that are not whole")
    hot = our.one_hot(indices.astype(int), int(depth.item()))
    return _moved(our.where(hot == 1, values[1, ...], values[0, ...]), -1, axis)


def _cumsum(x, axis, exclusive=0, reverse=0):
    axis = axis.item() % x.ndim
    sums = our.cumsum(our.flip(x, axis) if reverse else x, axis)
    if exclusive:
        zeros = [0] * x.ndim
        sums = our.window(our.pad(sums, [int(k == axis) for k in range(x.ndim)], zeros, zeros, 0), zeros, x.shape)
    return our.flip(sums, axis) if reverse else sums


def _matmul(a, b):
    if b.ndim == 1 and a.ndim <= 2:
        return our.dot(a, b) if a.ndim == 1 else our.mv(a, b)
    if (a.ndim, b.ndim) == (1, 2):
        return our.mtv(b, a)
    product = our.matmul(
        a if a.ndim > 1 else our.reshape(a, (1, a.size)), b if b.ndim > 1 else our.reshape(b, (b.size, 1))
    )
    return product if min(a.ndim, b.ndim) > 1 else our.sum_axis(product, -2 if a.ndim == 1 else -1)


def _gemm(a, b, c=0, alpha=1, beta=1, transA=0, transB=0):
    product = _matmul(_moved(a, -1, -2) if transA else a, _moved(b, -1, -2) if transB else b)
    return our.add(our.mul(product, alpha), our.mul(np.asarray(c if beta else 0, a.dtype), beta))


def _margins(x, size, strides, pads, auto_pad, dilations):
    """How much each image axis is padded before, and after."""
    need(x.ndim in (3, 4), "an image of three dimensions")
    need(set(dilations) <= {1}, "a dilated window")
    if auto_pad.startswith("SAME"):
        totals = [max((n - 1) // s * s + k - n, 0) for n, k, s in zip(x.shape[2:], size, strides, strict=True)]
        halves = [n // 2 for n in totals], [n - n // 2 for n in totals]
        return halves if auto_pad == "SAME_UPPER" else halves[::-1]
    pads = pads or [0] * 2 * len(size)
    return pads[: len(size)], pads[len(size) :]


def _padded(x, before, after, value):
    return our.pad(x, [0, 0, *before], [0, 0, *after], [0] * x.ndim, value)


def _conv(x, w, kernel_shape=None, strides=(1, 1), pads=None, auto_pad="", dilations=(), group=1):
    need(group == 1, "a grouped convolution")
    before, after = _margins(x, w.shape[2:], strides, pads, auto_pad, dilations)
    return (
        our.conv2d(x, w, strides, before)
        if before == after
        else our.conv2d(_padded(x, before, after, 0), w, strides, (0, 0))
    )


def _pool(name, x, kernel_shape, strides=None, pads=None, auto_pad="", dilations=(), ceil_mode=0, **options):
    def pooled(image):
        if x.ndim == 4:
            return getattr(our, name)(image, kernel_shape, strides)
        return _merged(getattr(our, name)(our.reshape(image, (*image.shape, 1)), [*kernel_shape, 1], [*strides, 1]), 2)

    strides = strides or [1] * len(kernel_shape)
    margins = _margins(x, kernel_shape, strides, pads, auto_pad, dilations)
    need(not ceil_mode, "a window that overhangs the image")
    if name == "max_pool2d":
        return pooled(_padded(x, *margins, -math.inf if x.dtype.kind == "f" else int(np.iinfo(x.dtype).min)))
    means = pooled(_padded(x, *margins, 0))
    return means if options.get("count_include_pad") else our.div(means, pooled(_padded(np.ones_like(x), *margins, 0)))


def _norm(name, x, *tables, axis=-1, epsilon=1e-5, stash_type=1):
    tables = [_merged(our.broadcast_to(table, x.shape[axis:]), 0) for table in tables]
    return our.reshape(getattr(our, name)(_merged(x, axis), *tables, epsilon), x.shape)


def _layer_norm(x, weight, bias, axis=-1, epsilon=1e-5, stash_type=1):
    mean = partial(_reduction("mean_axis"), axes=list(range(x.ndim)[axis:]))
    centred = our.sub(x, mean(x))
    scale = our.rsqrt(our.add(mean(our.mul(centred, centred)), epsilon))
    return _norm("layer_norm", x, weight, bias, axis=axis, epsilon=epsilon), mean(x), scale


def _cross_entropy(x, labels, weights=None, ignore_index=None, reduction="mean"):
    need(weights is None, "weights for the classes")
    rows = our.reshape(_moved(x, 1, -1), (labels.size, x.shape[1]))
    loss = our.cross_entropy(rows, _merged(labels, 0), ignore_index=ignore_index, reduction=reduction)
    return our.reshape(loss, labels.shape) if reduction == "none" else loss, our.log_softmax(x, 1)


def _heads_apart(x, heads):
    return x if x.ndim == 4 else _moved(our.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _heads_as_in(like, x):
    return x if like.ndim == 4 else _merged(_moved(x, 1, 2), 2)


def _attention(q, k, v, mask=None, past_k=None, past_v=None, lengths=None, is_causal=0, scale=None, **options):
    need(mask is None and lengths is None, "attention with a mask of its own")
    need(not options.get("softcap"), "attention with capped scores")
    need(options.get("left_window_size", -1) == options.get("right_window_size", -1) == -1, "attention in a window")
    queries = _heads_apart(q, options.get("q_num_heads"))
    k, v = [_heads_apart(x, options.get("kv_num_heads")) for x in (k, v)]
    if past_k is not None:
        need(not is_causal or k.shape[2] == queries.shape[2], "a causal mask that is aligned with neither end")
        k, v = our.concat(past_k, k, 2), our.concat(past_v, v, 2)
    attention = our.attention if k.shape[1] == queries.shape[1] else our.grouped_attention
    y = attention(queries, k, v, bool(is_causal), scale=scale, align="start" if past_k is None else "end")
    return _heads_as_in(q, y), k, v


def _rope(x, cos, sin, positions=None, interleaved=0, rotary_embedding_dim=0, num_heads=0):
    def shuffled(pairs, *sizes):
        return _merged(_moved(our.reshape(pairs, (*pairs.shape[:-1], *sizes)), -1, -2), -2) if interleaved else pairs

    heads = _heads_apart(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    tables = [_unsqueeze(t if positions is None else _gather(t, positions), np.array([1])) for t in (cos, sin)]
    turned, rest = our.split(heads, [width, heads.shape[-1] - width], -1)
    turned = shuffled(our.rope(shuffled(turned, width // 2, 2), *tables), 2, width // 2)
    return _heads_as_in(x, our.concat(turned, rest, -1))


def _div(x, y):
    need(x.dtype.kind not in "iu", "division of integers")
    return our.div(x, y)


def _gelu(x, approximate="none"):
    need(approximate == "none", "the tanh form of GELU")
    return our.gelu(x)


def _swish(*inputs, alpha=1):
    need(alpha == 1, "a scaled gate")
    return our.silu(*inputs) if len(inputs) == 1 else our.swiglu(*inputs)


def _named(name):
    return lambda *inputs: getattr(our, name)(*inputs)


RULES = {
    **{name: _named(name.lower()) for name in ("Add", "Sub", "Mul", "Where", "Identity", "Tile", "Relu", "Sigmoid")},
    **{name: _named(name.lower()) for name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh")},
    "Div": _div,
    "Gelu": _gelu,
    "Swish": _swish,
    "SwiGLU": _swish,
    "Sum": lambda *inputs: reduce(our.add, inputs),
    "Mean": lambda *inputs: our.div(reduce(our.add, inputs), len(inputs)),
    "Max": lambda *inputs: reduce(our.maximum, inputs),
    "ReduceSum": _reduction("sum_axis"),
    "ReduceMean": _reduction("mean_axis"),
    "ReduceMax": _reduction("max_axis"),
    "ReduceLogSumExp": _reduction("logsumexp"),
    "ArgMax": _argmax,
    "CumSum": _cumsum,
    "Softmax": lambda x, axis=-1: our.softmax(x, axis),
    "LogSoftmax": lambda x, axis=-1: our.log_softmax(x, axis),
    "Hardmax": lambda x, axis=-1: _moved(our.one_hot(our.argmax(x, axis), x.shape[axis]), -1, axis),
    "Expand": lambda x, shape: our.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist())),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: our.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Squeeze": lambda x, axes: our.reshape(x, x.squeeze(tuple(axes)).shape),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: our.permute(x, perm or list(range(x.ndim))[::-1]),
    "Concat": lambda *inputs, axis: reduce(lambda x, y: our.concat(x, y, axis), inputs),
    "Slice": _slice,
    "Pad": _pad,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: our.gather(x, indices, axis),
    "ScatterElements": _scatter_elements,
    "OneHot": _one_hot,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "MaxPool": partial(_pool, "max_pool2d"),
    "AveragePool": partial(_pool, "avg_pool2d"),
    "GlobalMaxPool": lambda x: _pool("max_pool2d", x, x.shape[2:]),
    "GlobalAveragePool": lambda x: _pool("avg_pool2d", x, x.shape[2:]),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": partial(_norm, "rms_norm"),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Attention": _attention,
    "RotaryEmbedding": _rope,
}
