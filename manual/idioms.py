"""What a library's users would write for an operator that has no binding there. The tests run every entry.

An entry is Python whose last line is the result, with the operator's options at their defaults. `xp` stands for `np`,
`jnp` or `torch`. For ONNX each capitalised call is a node, and None says that there is no short chain of them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from textwrap import dedent
from typing import Any


@dataclass(frozen=True)
class Idiom:
    code: str
    narrowing: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `check` that leave out what the narrowing does."""


NUMPY, TORCH, JAX, ONNX = ("numpy",), ("torch",), ("jax",), ("onnxruntime",)
_MODULES = {"numpy": "np", "torch": "torch", "jax": "jnp"}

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

_TABLE: dict[str, dict[tuple[str, ...], Idiom | str | None]] = {
    "relu": {NUMPY: "np.maximum(x, 0)"},
    "rsqrt": {NUMPY: "1 / np.sqrt(x)", ONNX: "Reciprocal(Sqrt(x))"},
    "sigmoid": {NUMPY: "1 / (1 + np.exp(-x))"},
    "gelu": {NUMPY: "from scipy.special import ndtr  # NumPy has no erf\nx * ndtr(x)"},
    "silu": {NUMPY: "x / (1 + np.exp(-x))", ONNX: "Mul(x, Sigmoid(x))"},
    "swiglu": {
        NUMPY: "a / (1 + np.exp(-a)) * b",
        TORCH: "functional.silu(a) * b",
        JAX: "nn.silu(a) * b",
        ONNX: "Mul(Mul(a, Sigmoid(a)), b)",
    },
    "softmax": {NUMPY: _SHIFTED + "np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)"},
    "log_softmax": {NUMPY: _SHIFTED + "shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))"},
    "logsumexp": {NUMPY: "np.logaddexp.reduce(x, axis)"},
    "tempered_softmax": {
        NUMPY: """
            scaled = x / temperature
            weights = np.exp(scaled - scaled.max(axis, keepdims=True))
            weights / weights.sum(axis, keepdims=True)""",
        TORCH: "torch.softmax(x / temperature, axis)",
        JAX: "nn.softmax(x / temperature, axis)",
        ONNX: "Softmax(Div(x, temperature), axis=axis)",
    },
    "mse": {
        NUMPY + JAX: "xp.mean((x - target) ** 2)",
        ONNX: Idiom("ReduceMean(Pow(Sub(x, target), 2), keepdims=0)", "ReduceMean needs an entry", {"min_size": 1}),
    },
    "cross_entropy": {
        NUMPY: """
            shifted = logits - logits.max(1, keepdims=True)
            np.mean(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels])""",
        JAX: "-nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()",
    },
    "rms_norm": {NUMPY + JAX: "x / xp.sqrt(xp.mean(x**2, -1, keepdims=True) + eps) * weight"},
    "layer_norm": {
        NUMPY + JAX: "(x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias"
    },
    "attention": {NUMPY: _ATTENTION},
    "grouped_attention": {NUMPY: _REPEATED_HEADS + _ATTENTION},
    "rope": {
        NUMPY + TORCH + JAX: """
            a, b = x[..., :cos.shape[-1]], x[..., cos.shape[-1]:]
            xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)""",
        ONNX: Idiom(
            "RotaryEmbedding(x, Squeeze(cos, [1]), Squeeze(sin, [1]))",
            "x is [batch, heads, positions, width] and not empty, and the tables are [batch, 1, positions, width / 2]",
            {
                "requires": lambda x, cos: (
                    (x.rank == 4) & (x.shape >= 1) & (cos.shape == [x.shape[0], 1, x.shape[2], x.shape[3] // 2])
                )
            },
        ),
    },
    "conv2d": {
        NUMPY: """
            padded = np.pad(x, [(n, n) for n in (0, 0, *padding)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
            np.einsum('nchwij,fcij->nfhw', windows[:, :, ::stride[0], ::stride[1]], w)"""
    },
    "max_pool2d": {NUMPY: _WINDOWS + "windows.max((4, 5))"},
    "avg_pool2d": {
        NUMPY: _WINDOWS + "windows.mean((4, 5))",
        JAX: "lax.reduce_window(x, 0.0, lax.add, (1, 1, *size), (1, 1, *stride), 'VALID') / (size[0] * size[1])",
    },
    "sum_to": {
        NUMPY + JAX: _SUMMED_AXES + "x.sum(axes, x.dtype).reshape(shape)",
        ONNX: _SUMMED_AXES + "Reshape(ReduceSum(x, axes, noop_with_empty_axes=1), shape, allowzero=1)",
    },
    "tree_sum": {
        NUMPY + TORCH + JAX: """
            while len(x) > 1:
                pairs = x[:-1:2] + x[1::2]
                x = xp.concatenate([pairs, x[2 * len(pairs):]])
            x[0]""",
        ONNX: None,
    },
    "place": {
        ONNX: Idiom(
            """
            places = Transpose(NonZero(Expand(1, Shape(update))))
            ScatterND(x, Add(places, start), Reshape(update, [-1]))""",
            "ScatterND needs an axis",
            {"requires": lambda x: x.rank >= 1},
        )
    },
    "copy_rows_to_tensor": {
        ONNX: """
            places = Unsqueeze(Unique(rows), [1])
            ScatterND(x, places, Expand(row, Shape(places)))"""
    },
    "split_equal": {ONNX: "SplitToSequence(x, [x.shape[axis] // parts] * parts, axis=axis)"},
    "split_every": {
        NUMPY + JAX: "xp.split(x, list(range(0, x.shape[axis], length)), axis)[1:]",
    },
    "split_padded": {
        NUMPY + TORCH: _KEPT + "out = xp.zeros(filled.shape, dtype=x.dtype)\n    out[filled] = kept\n    out",
        JAX: _KEPT + "jnp.zeros(filled.shape, x.dtype).at[filled].set(kept)",
        ONNX: None,
    },
    "one_hot": {NUMPY: "(indices[..., None] == np.arange(depth)).astype(np.float32)"},
    "sequence_one_hot": {
        NUMPY: "(indices[:, None] == np.arange(depth)).astype(np.float32)",
        TORCH: Idiom("functional.one_hot(indices, depth).float()", "F.one_hot refuses a depth of 0", _HAS_DEPTH),
        JAX: "nn.one_hot(indices, depth, dtype=jnp.float32)",
        ONNX: Idiom("OneHot(indices, depth, [0.0, 1.0])", "ONNX Runtime refuses a depth of 0", _HAS_DEPTH),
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
        NUMPY + JAX: Idiom(_BUCKETS.format(pieces="xp.split(boundaries, lengths.cumsum())"), *_BUCKETED),
        TORCH: Idiom(_BUCKETS.format(pieces="boundaries.split(lengths.tolist())"), *_BUCKETED),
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
    "padded_segment_one_hot": {
        NUMPY: _PLACES + "out = np.zeros(shape, np.float32)\n    out[segment_ids, places, indices] = 1\n    out",
        TORCH: Idiom(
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
}


def _written(entry: Idiom | str, library: str) -> Idiom:
    idiom = Idiom(entry) if isinstance(entry, str) else entry
    return replace(idiom, code=re.sub(r"\bxp\b", _MODULES.get(library, ""), dedent(idiom.code).strip()))


IDIOMS = {
    (name, library): None if entry is None else _written(entry, library)
    for name, entries in _TABLE.items()
    for libraries, entry in entries.items()
    for library in libraries
}
"""By operator and library."""
