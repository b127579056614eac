"""How each library spells each operator. The manual shows these, and the tests run them all.

A spelling is Python whose last line is the result. It takes the keyword-only options that it mentions, and holds for
the defaults of the others. `xp` stands for `np`, `jnp` or `torch`. For ONNX each capitalised call is a node, and None
says that there is no short chain of them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from textwrap import dedent
from typing import Any


@dataclass(frozen=True)
class Spelling:
    """What the library's users would write. In the table, a string will do for one with no narrowing."""

    code: str
    narrowing: str = ""
    """How the library's convention is narrower than ours. docs/findings.md lists those of kernels."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `check` that leave out what the narrowing does."""


class Kernel(Spelling):
    """A call of the library's own kernel for the operator, which `opsem check --library` tests."""


NUMPY, TORCH, JAX, ONNX = ("numpy",), ("torch",), ("jax",), ("onnxruntime",)
_MODULES = {"numpy": "np", "torch": "torch", "jax": "jnp"}

_TORCH_ATTENTION = """
    queries, keys = q.shape[-2], k.shape[-2]
    mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal and align == 'end' else None
    functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None, scale=scale{})"""
_JAX_ATTENTION = Kernel(
    """
    heads_inside = [jnp.swapaxes(each, -2, -3) for each in (q, k, v)]
    jnp.swapaxes(nn.dot_product_attention(*heads_inside, is_causal=causal, scale=scale), -2, -3)""",
    "dot_product_attention needs a head, at most one more batch axis, and values as wide as the keys",
    {"requires": lambda q, k, v: (3 <= q.rank) & (q.rank <= 4) & (k.shape[-3] >= 1) & (k.shape == v.shape)},
)
_ONNX_ATTENTION = Kernel(
    "Attention(q, k, v, is_causal=int(causal), scale=scale)",
    "Attention takes one batch axis and heads",
    {"requires": lambda q: q.rank == 4},
)
_ATTENTION = """
    scores = q @ k.mT / max(q.shape[-1], 1) ** 0.5
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights / weights.sum(-1, keepdims=True) @ v"""
_REPEATED_HEADS = """
    k, v = (np.repeat(each, q.shape[-3] // each.shape[-3], -3) for each in (k, v))"""
_WINDOWS = """
    windows = np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::stride[0], ::stride[1]]
    """
_SUMMED_AXES = """
    lead = x.ndim - len(shape)
    axes = tuple(a for a in range(x.ndim) if a < lead or shape[a - lead] == 1)
    """
_SHIFTED = """
    shifted = x - x.max(axis, keepdims=True)
    """
_PLACES = """
    lengths = xp.bincount(segment_ids)
    places = xp.arange(len(indices)) - xp.searchsorted(segment_ids, segment_ids)
    shape = len(lengths), lengths.max(initial=0), depth
    """
_KEPT = """
    kept = x[xp.arange(x.shape[1]) < lengths.sum(1, keepdims=True)]
    filled = xp.arange(max(lengths.flatten().tolist(), default=0)) < lengths[..., None]
    """
_BUCKETS = """
    blocks = []
    for column, cuts in zip(x.T, {pieces}):
        bucket = (xp.searchsorted(cuts, column) + xp.searchsorted(cuts, column, side='right')) // 2
        blocks.append(xp.eye(len(cuts) + 1, dtype=x.dtype)[bucket])
    xp.hstack(blocks)"""
_BUCKETED = "x needs a column, and must hold no NaN", {"requires": lambda x: (x.shape[1] >= 1) & (x <= x)}
_HAS_DEPTH = {"requires": lambda depth: depth >= 1}
_ATTENDED = """
        keys, values = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (keys, values))
        scores = torch.einsum('qhd,khd->hqk', queries, keys) * (max(q.shape[2], 1) ** -0.5 if scale is None else scale)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        """
_SEQUENCES = """
    out = xp.zeros((*q.shape[:2], v.shape[2]), dtype=q.dtype)
    for a, b, c, d in zip(cu_seqlens_q, cu_seqlens_q[1:], cu_seqlens_k, cu_seqlens_k[1:]):
        queries, keys, values = q[a:b], k[c:d], v[c:d]
        back = xp.arange(d - (b - a), d)[:, None] - xp.arange(c, d)"""
_PAGES = """
    out, size = xp.zeros((*q.shape[:2], v_cache.shape[3]), dtype=q.dtype), k_cache.shape[1]
    for b, length in enumerate(seq_lens.tolist()):
        seen = xp.arange(max(0, length - window) if window else 0, length)
        slots = block_table[b, seen // size], seen % size
        queries, keys, values = q[b:b + 1], k_cache[slots], v_cache[slots]"""
_WRITTEN = """
    out, kept = cache.{}(), slots >= 0
    out[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = x[kept]
    out"""
_ROUTED = """
    weights / weights.sum(1, keepdims=True) if renormalize else weights, ids"""
_SCANNED = """
    out, h = xp.empty_like(x), 0 if initial is None else initial
    for t in range(x.shape[axis]):
        h = xp.moveaxis(gates, axis, 0)[t] * h + xp.moveaxis(x, axis, 0)[t]
        xp.moveaxis(out, axis, 0)[t] = h
    out"""
_BLOCK_SCALES = """
    padded = xp.pad(abs(x), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
    peaks = padded.reshape(*x.shape[:-1], padded.shape[-1] // block, block).max(-1)
    scales = xp.maximum(peaks.astype('float32'), eps) / {}
    scaled = x / scales[..., xp.arange(x.shape[-1]) // block]
    """
_TORCH_BLOCK_SCALES = """
    padded = functional.pad(x.abs(), (0, -x.shape[-1] % block))
    scales = padded.unflatten(-1, (padded.shape[-1] // block, block)).amax(-1).float().clamp(min=eps) / {}
    scaled = x / scales[..., torch.arange(x.shape[-1]) // block]
    """
_DEQUANTIZED: dict[tuple[str, ...], Spelling | str | None] = {
    TORCH: "q.to(scales.dtype) * scales[..., torch.arange(q.shape[-1]) // block]",
    NUMPY + JAX: "q.astype(scales.dtype) * scales[..., xp.arange(q.shape[-1]) // block]",
    ONNX: None,
}
_NIBBLES = """
    bits = xp.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1]).{}
    (bits ^ 8) - 8 if signed else bits"""

_TABLE: dict[str, dict[tuple[str, ...], Spelling | str | None]] = {
    "attention": {
        TORCH: Kernel(_TORCH_ATTENTION.format("")),
        JAX: _JAX_ATTENTION,
        ONNX: _ONNX_ATTENTION,
        NUMPY: _ATTENTION,
    },
    "grouped_attention": {
        TORCH: Kernel(_TORCH_ATTENTION.format(", enable_gqa=True")),
        JAX: _JAX_ATTENTION,
        ONNX: _ONNX_ATTENTION,
        NUMPY: _REPEATED_HEADS + _ATTENTION,
    },
    "rope": {
        NUMPY + TORCH + JAX: """
            a, b = x[..., :cos.shape[-1]], x[..., cos.shape[-1]:]
            xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)""",
        ONNX: Spelling(
            "RotaryEmbedding(x, Squeeze(cos, [1]), Squeeze(sin, [1]))",
            "x is [batch, heads, positions, width] and not empty, and the tables are [batch, 1, positions, width / 2]",
            {
                "requires": lambda x, cos: (
                    (x.rank == 4) & (x.shape >= 1) & (cos.shape == [x.shape[0], 1, x.shape[2], x.shape[3] // 2])
                )
            },
        ),
    },
    "broadcast_to": {NUMPY + TORCH + JAX: Kernel("xp.broadcast_to(x, shape)"), ONNX: Kernel("Expand(x, shape)")},
    "sum_to": {
        TORCH: Kernel("x.sum_to_size(shape).to(x.dtype)"),
        NUMPY + JAX: _SUMMED_AXES + "x.sum(axes, x.dtype).reshape(shape)",
        ONNX: _SUMMED_AXES + "Reshape(ReduceSum(x, axes, noop_with_empty_axes=1), shape, allowzero=1)",
    },
    "add": {NUMPY + TORCH + JAX: Kernel("xp.add(x, y)"), ONNX: Kernel("Add(x, y)")},
    "sub": {NUMPY + JAX: Kernel("xp.subtract(x, y)"), TORCH: Kernel("torch.sub(x, y)"), ONNX: Kernel("Sub(x, y)")},
    "mul": {NUMPY + JAX: Kernel("xp.multiply(x, y)"), TORCH: Kernel("torch.mul(x, y)"), ONNX: Kernel("Mul(x, y)")},
    "div": {NUMPY + JAX: Kernel("xp.divide(x, y)"), TORCH: Kernel("torch.div(x, y)"), ONNX: Kernel("Div(x, y)")},
    "where": {NUMPY + TORCH + JAX: Kernel("xp.where(mask, x, y)"), ONNX: Kernel("Where(mask, x, y)")},
    "conv2d": {
        TORCH: Kernel(
            "functional.conv2d(x, w, None, stride, padding)",
            "F.conv2d needs a filter, a channel and a pixel",
            {"requires": lambda x, w: (x.shape[1:] >= 1) & (w.shape[0] >= 1)},
        ),
        JAX: Kernel("lax.conv_general_dilated(x, w, stride, [(n, n) for n in padding])"),
        ONNX: Kernel("Conv(x, w, strides=stride, pads=padding * 2)"),
        NUMPY: """
            padded = np.pad(x, [(n, n) for n in (0, 0, *padding)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
            np.einsum('nchwij,fcij->nfhw', windows[:, :, ::stride[0], ::stride[1]], w)""",
    },
    "max_pool2d": {
        TORCH: Kernel(
            "functional.max_pool2d(x, size, stride)", "pooling needs a channel", {"requires": lambda x: x.shape[1] >= 1}
        ),
        JAX: Kernel("""
            lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
            lax.reduce_window(x, x.dtype.type(lowest), lax.max, (1, 1, *size), (1, 1, *stride), 'VALID')"""),
        ONNX: Kernel("MaxPool(x, kernel_shape=size, strides=stride)"),
        NUMPY: _WINDOWS + "windows.max((4, 5))",
    },
    "avg_pool2d": {
        TORCH: Kernel(
            "functional.avg_pool2d(x, size, stride)", "pooling needs a channel", {"requires": lambda x: x.shape[1] >= 1}
        ),
        ONNX: Kernel("AveragePool(x, kernel_shape=size, strides=stride)"),
        NUMPY: _WINDOWS + "windows.mean((4, 5))",
        JAX: "lax.reduce_window(x, 0.0, lax.add, (1, 1, *size), (1, 1, *stride), 'VALID') / (size[0] * size[1])",
    },
    "maximum": {NUMPY + TORCH + JAX: Kernel("xp.maximum(x, y)"), ONNX: Kernel("Max(x, y)")},
    "relu": {
        TORCH: Kernel("functional.relu(x)"),
        JAX: Kernel("nn.relu(x)"),
        ONNX: Kernel("Relu(x)"),
        NUMPY: "np.maximum(x, 0)",
    },
    "exp": {NUMPY + TORCH + JAX: Kernel("xp.exp(x)"), ONNX: Kernel("Exp(x)")},
    "log": {NUMPY + TORCH + JAX: Kernel("xp.log(x)"), ONNX: Kernel("Log(x)")},
    "sqrt": {NUMPY + TORCH + JAX: Kernel("xp.sqrt(x)"), ONNX: Kernel("Sqrt(x)")},
    "rsqrt": {
        TORCH: Kernel("torch.rsqrt(x)"),
        JAX: Kernel("lax.rsqrt(x)"),
        NUMPY: "1 / np.sqrt(x)",
        ONNX: "Reciprocal(Sqrt(x))",
    },
    "sin": {NUMPY + TORCH + JAX: Kernel("xp.sin(x)"), ONNX: Kernel("Sin(x)")},
    "cos": {NUMPY + TORCH + JAX: Kernel("xp.cos(x)"), ONNX: Kernel("Cos(x)")},
    "tanh": {NUMPY + TORCH + JAX: Kernel("xp.tanh(x)"), ONNX: Kernel("Tanh(x)")},
    "sigmoid": {
        TORCH: Kernel("functional.sigmoid(x)"),
        JAX: Kernel("nn.sigmoid(x)"),
        ONNX: Kernel("Sigmoid(x)"),
        NUMPY: "1 / (1 + np.exp(-x))",
    },
    "gelu": {
        TORCH: Kernel("functional.gelu(x)"),
        JAX: Kernel("nn.gelu(x, approximate=False)"),
        ONNX: Kernel("Gelu(x)"),
        NUMPY: "from scipy.special import ndtr  # NumPy has no erf\nx * ndtr(x)",
    },
    "silu": {
        TORCH: Kernel("functional.silu(x)"),
        JAX: Kernel("nn.silu(x)"),
        NUMPY: "x / (1 + np.exp(-x))",
        ONNX: "Mul(x, Sigmoid(x))",
    },
    "swiglu": {
        NUMPY: "a / (1 + np.exp(-a)) * b",
        TORCH: "functional.silu(a) * b",
        JAX: "nn.silu(a) * b",
        ONNX: "Mul(Mul(a, Sigmoid(a)), b)",
    },
    "gather": {
        NUMPY + JAX: Kernel("xp.take_along_axis(x, indices, axis)"),
        TORCH: Kernel("torch.gather(x, axis, indices)"),
        ONNX: Kernel("GatherElements(x, indices, axis=axis)"),
    },
    "scatter_add": {
        NUMPY: Kernel("""
            out, places = x.copy(), list(np.indices(indices.shape, sparse=True))
            places[axis] = indices
            np.add.at(out, tuple(places), updates)
            out"""),
        TORCH: Kernel("torch.scatter_add(x, axis, indices, updates)"),
        JAX: Kernel("""
            places = list(jnp.indices(indices.shape, sparse=True))
            places[axis] = indices
            x.at[tuple(places)].add(updates)"""),
        ONNX: Kernel("ScatterElements(x, indices, updates, axis=axis, reduction='add')"),
    },
    "reshape": {NUMPY + TORCH + JAX: Kernel("xp.reshape(x, shape)"), ONNX: Kernel("Reshape(x, shape, allowzero=1)")},
    "permute": {
        NUMPY + JAX: Kernel("xp.transpose(x, perm)"),
        TORCH: Kernel("torch.permute(x, perm)"),
        ONNX: Kernel("Transpose(x, perm=perm or None)"),
    },
    "flip": {
        NUMPY + JAX: Kernel("xp.flip(x, axis)"),
        TORCH: Kernel("torch.flip(x, [axis])"),
        ONNX: Kernel("Slice(x, [-1], [-2 ** 63], [axis], [-1])"),
    },
    "mv": {NUMPY + JAX: Kernel("xp.matmul(w, x)"), TORCH: Kernel("torch.mv(w, x)"), ONNX: Kernel("MatMul(w, x)")},
    "mtv": {NUMPY + TORCH + JAX: Kernel("xp.matmul(g, w)"), ONNX: Kernel("MatMul(g, w)")},
    "outer": {NUMPY + TORCH + JAX: Kernel("xp.outer(g, x)"), ONNX: Kernel("Einsum(g, x, equation='i,j->ij')")},
    "dot": {NUMPY + TORCH + JAX: Kernel("xp.dot(x, y)"), ONNX: Kernel("MatMul(x, y)")},
    "frob": {NUMPY + TORCH + JAX: Kernel("xp.tensordot(a, b)"), ONNX: Kernel("Einsum(a, b, equation='ij,ij->')")},
    "matmul": {NUMPY + TORCH + JAX: Kernel("xp.matmul(a, b)"), ONNX: Kernel("MatMul(a, b)")},
    "mse": {
        TORCH: Kernel("functional.mse_loss(x, target)"),
        NUMPY + JAX: "xp.mean((x - target) ** 2)",
        ONNX: Spelling(
            "ReduceMean(Pow(Sub(x, target), 2), keepdims=0)", "ReduceMean needs an element", {"min_size": 1}
        ),
    },
    "cross_entropy": {
        TORCH: Kernel("""
            ignored = -100 if ignore_index is None else ignore_index
            functional.cross_entropy(logits, labels, ignore_index=ignored, reduction=reduction)"""),
        ONNX: Kernel("SoftmaxCrossEntropyLoss(logits, labels, ignore_index=ignore_index, reduction=reduction)"),
        NUMPY: """
            shifted = logits - logits.max(1, keepdims=True)
            np.mean(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels])""",
        JAX: "-nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()",
    },
    "rms_norm": {
        TORCH: Kernel("functional.rms_norm(x, x.shape[-1:], weight, eps)"),
        ONNX: Kernel("RMSNormalization(x, weight, epsilon=eps)"),
        NUMPY + JAX: "x / xp.sqrt(xp.mean(x**2, -1, keepdims=True) + eps) * weight",
    },
    "layer_norm": {
        TORCH: Kernel("functional.layer_norm(x, x.shape[-1:], weight, bias, eps)"),
        ONNX: Kernel("LayerNormalization(x, weight, bias, epsilon=eps)"),
        NUMPY + JAX: "(x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias",
    },
    "one_hot": {
        TORCH: Kernel(
            "functional.one_hot(indices, depth).float()",
            "F.one_hot refuses a depth of 0",
            {"requires": lambda depth: depth >= 1},
        ),
        JAX: Kernel("nn.one_hot(indices, depth, dtype=jnp.float32)"),
        ONNX: Kernel("OneHot(indices, depth, np.array([0, 1], np.float32))"),
        NUMPY: "(indices[..., None] == np.arange(depth)).astype(np.float32)",
    },
    "weighted_one_hot": {
        NUMPY + TORCH + JAX: "xp.where(indices[..., None] == xp.arange(depth), weights[..., None], 0)",
        ONNX: """
            zeros = Expand(CastLike(0, weights), [*indices.shape, depth])
            ScatterElements(zeros, Unsqueeze(indices, [-1]), Unsqueeze(weights, [-1]), axis=-1)""",
    },
    "batch_one_hot": {
        NUMPY + JAX: "(xp.repeat(x, lengths, 1) == values).astype(x.dtype)",
        TORCH: "(x.repeat_interleave(lengths, 1) == values).to(x.dtype)",
        ONNX: None,
    },
    "batch_bucket_one_hot": {
        NUMPY + JAX: Spelling(_BUCKETS.format(pieces="xp.split(boundaries, lengths.cumsum())"), *_BUCKETED),
        TORCH: Spelling(_BUCKETS.format(pieces="boundaries.split(lengths.tolist())"), *_BUCKETED),
        ONNX: None,
    },
    "segment_one_hot": {
        NUMPY: """
            out = np.zeros((len(lengths), depth), np.float32)
            out[np.repeat(np.arange(len(lengths)), lengths), indices] = 1
            out""",
        TORCH: """
            out = torch.zeros(len(lengths), depth)
            out[torch.repeat_interleave(lengths), indices] = 1
            out""",
        JAX: """
            segments = jnp.repeat(jnp.arange(len(lengths)), lengths)
            jnp.zeros((len(lengths), depth), jnp.float32).at[segments, indices].set(1)""",
        ONNX: None,
    },
    "sequence_one_hot": {
        NUMPY: "(indices[:, None] == np.arange(depth)).astype(np.float32)",
        TORCH: Spelling("functional.one_hot(indices, depth).float()", "F.one_hot refuses a depth of 0", _HAS_DEPTH),
        JAX: "nn.one_hot(indices, depth, dtype=jnp.float32)",
        ONNX: Spelling("OneHot(indices, depth, [0.0, 1.0])", "ONNX Runtime refuses a depth of 0", _HAS_DEPTH),
    },
    "padded_segment_one_hot": {
        NUMPY: _PLACES + "out = np.zeros(shape, np.float32)\n    out[segment_ids, places, indices] = 1\n    out",
        TORCH: Spelling(
            """
            pieces = functional.one_hot(indices, depth).float().split(segment_ids.bincount().tolist())
            torch.nn.utils.rnn.pad_sequence(pieces, batch_first=True)""",
            "pad_sequence needs a segment",
            {"requires": lambda indices: indices.shape[0] >= 1},
        ),
        JAX: _PLACES + "jnp.zeros(shape, jnp.float32).at[segment_ids, places, indices].set(1)",
        ONNX: None,
    },
    "partition_by": {
        NUMPY + TORCH + JAX: "[values[shard_ids == s] for s in range(shards)]",
        ONNX: "[Compress(values, Equal(shard_ids, s), axis=0) for s in range(shards)]",
    },
    "partition": {
        NUMPY + TORCH + JAX: "[values[keys % shards == s] for s in range(shards)]",
        ONNX: "[Compress(values, Equal(Mod(keys, shards), s), axis=0) for s in range(shards)]",
    },
    "lengths_partition": {
        NUMPY + TORCH + JAX: """
            masks = [keys % shards == s for s in range(shards)]
            segments = xp.searchsorted(lengths.cumsum(0), xp.arange(len(keys)), side='right')
            [xp.bincount(segments[m], minlength=len(lengths)) for m in masks], [values[m] for m in masks]""",
        ONNX: None,
    },
    "gather_by_key": {
        NUMPY + TORCH + JAX: """
            order = xp.argsort(keys % len(parts), stable=True)
            xp.concatenate(parts)[xp.argsort(order)]""",
        ONNX: """
            rows = Concat(*parts, axis=0)
            order = Concat(*[NonZero(Equal(Mod(keys, len(parts)), s)) for s in range(len(parts))], axis=1)
            ScatterND(rows, Transpose(order), rows)""",
    },
    "sum_axis": {
        NUMPY + TORCH: Kernel("xp.sum(x, axis, dtype=x.dtype)"),
        JAX: Kernel("jnp.sum(x, axis, promote_integers=False)"),
        ONNX: Kernel("ReduceSum(x, [axis], keepdims=0)"),
    },
    "sum_axis_keep": {
        NUMPY: Kernel("np.sum(x, axis, dtype=x.dtype, keepdims=True)"),
        TORCH: Kernel("torch.sum(x, axis, keepdim=True, dtype=x.dtype)"),
        JAX: Kernel("jnp.sum(x, axis, keepdims=True, promote_integers=False)"),
        ONNX: Kernel("ReduceSum(x, [axis], keepdims=1)"),
    },
    "mean_axis": {NUMPY + TORCH + JAX: Kernel("xp.mean(x, axis)"), ONNX: Kernel("ReduceMean(x, [axis], keepdims=0)")},
    "max_axis": {
        NUMPY + JAX: Kernel("xp.max(x, axis)"),
        TORCH: Kernel("torch.amax(x, axis)"),
        ONNX: Kernel("ReduceMax(x, [axis], keepdims=0)"),
    },
    "argmax": {NUMPY + TORCH + JAX: Kernel("xp.argmax(x, axis)"), ONNX: Kernel("ArgMax(x, axis=axis, keepdims=0)")},
    "cumsum": {
        NUMPY + JAX: Kernel("xp.cumsum(x, axis, x.dtype)"),
        TORCH: Kernel("torch.cumsum(x, axis, dtype=x.dtype)"),
        ONNX: Kernel("CumSum(x, axis)"),
    },
    "tree_sum": {
        NUMPY + TORCH + JAX: """
            while len(x) > 1:
                pairs = x[:-1:2] + x[1::2]
                x = xp.concatenate([pairs, x[2 * len(pairs):]])
            x[0]""",
        ONNX: None,
    },
    "identity": {NUMPY + JAX: Kernel("xp.copy(x)"), TORCH: Kernel("torch.clone(x)"), ONNX: Kernel("Identity(x)")},
    "gather_rows": {
        NUMPY + JAX: Kernel("xp.take(x, rows, axis=0)"),
        TORCH: Kernel("torch.index_select(x, 0, rows)"),
        ONNX: Kernel("Gather(x, rows)"),
    },
    "copy_rows_to_tensor": {
        NUMPY: Kernel("""
            out = x.copy()
            out[rows] = row
            out"""),
        TORCH: Kernel("torch.index_put(x, (rows.unique(),), row)"),
        JAX: Kernel("x.at[rows].set(row)"),
        ONNX: """
            places = Unsqueeze(Unique(rows), [1])
            ScatterND(x, places, Expand(row, Shape(places)))""",
    },
    "softmax": {
        TORCH: Kernel("torch.softmax(x, axis)"),
        JAX: Kernel("nn.softmax(x, axis)"),
        ONNX: Kernel("Softmax(x, axis=axis)"),
        NUMPY: _SHIFTED + "np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)",
    },
    "log_softmax": {
        TORCH: Kernel("torch.log_softmax(x, axis)"),
        JAX: Kernel("nn.log_softmax(x, axis)"),
        ONNX: Kernel("LogSoftmax(x, axis=axis)"),
        NUMPY: _SHIFTED + "shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))",
    },
    "logsumexp": {
        TORCH: Kernel("torch.logsumexp(x, axis)"),
        JAX: Kernel("nn.logsumexp(x, axis)"),
        ONNX: Kernel("ReduceLogSumExp(x, [axis], keepdims=0)"),
        NUMPY: "np.logaddexp.reduce(x, axis)",
    },
    "tempered_softmax": {
        NUMPY: """
            scaled = x / temperature
            weights = np.exp(scaled - scaled.max(axis, keepdims=True))
            weights / weights.sum(axis, keepdims=True)""",
        TORCH: "torch.softmax(x / temperature, axis)",
        JAX: "nn.softmax(x / temperature, axis)",
        ONNX: "Softmax(Div(x, temperature), axis=axis)",
    },
    "split": {
        NUMPY: Kernel("np.split(x, np.cumsum(lengths), axis)[:-1]"),
        TORCH: Kernel("list(torch.split(x, lengths.tolist(), axis))"),
        JAX: Kernel("list(lax.split(x, lengths.tolist(), axis % x.ndim))"),
        ONNX: Kernel("SplitToSequence(x, lengths, axis=axis)"),
    },
    "split_equal": {
        NUMPY + JAX: Kernel("xp.split(x, parts, axis)"),
        TORCH: Kernel("list(torch.tensor_split(x, parts, axis))"),
        ONNX: "SplitToSequence(x, [x.shape[axis] // parts] * parts, axis=axis)",
    },
    "split_every": {
        TORCH: Kernel(
            "list(torch.split(x, length, axis))",
            "torch.split cuts an empty axis into one piece",
            {"requires": lambda x, axis: x.shape[axis % x.rank] >= 1},
        ),
        ONNX: Kernel("SplitToSequence(x, length, axis=axis)"),
        NUMPY + JAX: "xp.split(x, list(range(0, x.shape[axis], length)), axis)[1:]",
    },
    "split_padded": {
        NUMPY + TORCH: _KEPT + "out = xp.zeros(filled.shape, dtype=x.dtype)\n    out[filled] = kept\n    out",
        JAX: _KEPT + "jnp.zeros(filled.shape, x.dtype).at[filled].set(kept)",
        ONNX: None,
    },
    "tile": {NUMPY + TORCH + JAX: Kernel("xp.tile(x, reps)"), ONNX: Kernel("Tile(x, reps)")},
    "window": {
        NUMPY + TORCH: Kernel("x[(*(slice(a, a + n) for a, n in zip(start, size)), ...)]"),
        JAX: Kernel("lax.slice(x, start, [a + n for a, n in zip(start, size)])"),
        ONNX: Kernel("Slice(x, start, [a + n for a, n in zip(start, size)], range(x.ndim), [1] * x.ndim)"),
    },
    "place": {
        NUMPY: Kernel("""
            out = x.copy()
            out[(*(slice(a, a + n) for a, n in zip(start, update.shape)), ...)] = update
            out"""),
        TORCH: Kernel("""
            out = x.clone()
            out[(*(slice(a, a + n) for a, n in zip(start, update.shape)), ...)] = update
            out"""),
        JAX: Kernel("lax.dynamic_update_slice(x, update, start)"),
        ONNX: Spelling(
            """
            places = Transpose(NonZero(Expand(1, Shape(update))))
            ScatterND(x, Add(places, start), Reshape(update, [-1]))""",
            "ScatterND needs an axis",
            {"requires": lambda x: x.rank >= 1},
        ),
    },
    "concat": {
        NUMPY + JAX: Kernel("xp.concatenate([x, y], axis)"),
        TORCH: Kernel("torch.cat([x, y], axis)"),
        ONNX: Kernel("Concat(x, y, axis=axis)"),
    },
    "strided_slice": {
        NUMPY + TORCH: Kernel("x[(*map(slice, start, stop, step), ...)]"),
        JAX: Kernel("lax.slice(x, start, stop, step)"),
        ONNX: Kernel("Slice(x, start, stop, range(x.ndim), step)"),
    },
    "pad": {
        NUMPY: Kernel(
            "np.pad(x, list(zip(before, after)), constant_values=value)",
            "np.pad needs an axis, and puts nothing between elements",
            {"requires": lambda x, between: (x.rank >= 1) & (between == 0)},
        ),
        TORCH: Kernel(
            "functional.pad(x, [n for pair in zip(before[::-1], after[::-1]) for n in pair], value=value)",
            "F.pad puts nothing between elements",
            {"requires": lambda between: between == 0},
        ),
        JAX: Kernel("lax.pad(x, jnp.asarray(value, x.dtype), list(zip(before, after, between)))"),
        ONNX: Kernel(
            "Pad(x, [*before, *after], np.array(value, x.dtype))",
            "Pad puts nothing between elements",
            {"requires": lambda between: between == 0},
        ),
    },
    "varlen_attention": {
        TORCH: (
            _SEQUENCES
            + _ATTENDED
            + """hidden = ((back < 0) & causal) | ((back.abs() >= window) & (window > 0))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
        out[a:b] = torch.einsum('hqk,khd->qhd', weights, values)
    out"""
        ),
        NUMPY + JAX + ONNX: None,
    },
    "paged_attention": {
        TORCH: _PAGES + _ATTENDED + "out[b] = torch.einsum('hqk,khd->hd', scores.softmax(-1), values)\n    out",
        NUMPY + JAX + ONNX: None,
    },
    "write_paged_cache": {
        TORCH: _WRITTEN.format("clone"),
        NUMPY: _WRITTEN.format("copy"),
        JAX: """
            pages = jnp.where(slots >= 0, slots // cache.shape[1], len(cache))
            cache.at[pages, slots % cache.shape[1]].set(x, mode='drop')""",
        ONNX: None,
    },
    "topk_routing": {
        TORCH: "\n    weights, ids = logits.softmax(1).topk(k)" + _ROUTED,
        JAX: "\n    weights, ids = lax.top_k(nn.softmax(logits), k)" + _ROUTED,
        NUMPY: """
    p = np.exp(logits - logits.max(1, keepdims=True))
    ids = np.argsort(-p, stable=True)[:, :k]
    weights = np.take_along_axis(p, ids, 1) / p.sum(1, keepdims=True)"""
        + _ROUTED,
        ONNX: None,
    },
    "grouped_matmul": {
        TORCH: """
            products = [rows @ matrix for rows, matrix in zip(x.split(group_sizes.tolist()), w)]
            torch.cat(products) if products else x @ w.sum(0)""",
        JAX: Kernel("lax.ragged_dot(x, w, group_sizes)"),
        NUMPY: "np.einsum('ri,rio->ro', x, np.repeat(w, group_sizes, 0))",
        ONNX: None,
    },
    "gated_recurrence": {
        NUMPY + TORCH: _SCANNED,
        JAX: "lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (gates, x), axis=axis)[1]",
        ONNX: None,
    },
    "quantize_int8": {
        TORCH: _TORCH_BLOCK_SCALES.format(127) + "scaled.round().to(torch.int8), scales",
        NUMPY + JAX: _BLOCK_SCALES.format(127) + "xp.rint(scaled).astype('int8'), scales",
        ONNX: None,
    },
    "dequantize_int8": _DEQUANTIZED,
    "quantize_float8": {
        TORCH: (
            "\n    float8 = getattr(torch, dtype)"
            + _TORCH_BLOCK_SCALES.format("torch.finfo(float8).max")
            + "scaled.to(float8), scales"
        ),
        NUMPY + JAX: _BLOCK_SCALES.format(448) + "scaled.astype('float8_e4m3fn'), scales",
        ONNX: None,
    },
    "dequantize_float8": _DEQUANTIZED,
    "pack_int4": {
        TORCH: "(x[..., ::2] & 15 | (x[..., 1::2] & 15) << 4).to(torch.uint8)",
        NUMPY + JAX: "(x[..., ::2] & 15 | (x[..., 1::2] & 15) << 4).astype('uint8')",
        ONNX: None,
    },
    "unpack_int4": {
        TORCH: _NIBBLES.format("to(torch.int8)"),
        NUMPY + JAX: _NIBBLES.format("astype('int8')"),
        ONNX: None,
    },
}


def _written(entry: Spelling | str, library: str) -> Spelling:
    spelling = Spelling(entry) if isinstance(entry, str) else entry
    return replace(spelling, code=re.sub(r"\bxp\b", _MODULES.get(library, ""), dedent(spelling.code).strip()))


SPELLINGS = {
    (name, library): None if entry is None else _written(entry, library)
    for name, entries in _TABLE.items()
    for libraries, entry in entries.items()
    for library in libraries
}
"""By operator and library."""
