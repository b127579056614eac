"""PyTorch's kernels. The gradients are what its autograd makes of them."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opsem.differential.bindings import Kernels, Narrowed, box, ends

ARRAYS = "torch"
UNSUPPORTED = r"not implemented for '"


def without_tf32() -> None:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False


def _place(x: Any, update: Any, start: Any) -> Any:
    out = x.clone()
    out[box(start, ends(start, update.shape))] = update
    return out


def _pad(x: Any, before: Any, after: Any, between: Any, value: Any) -> Any:
    return functional.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], value=value)


def _attention(q: Any, k: Any, v: Any, causal: bool, align: str = "start", **options: Any) -> Any:
    queries, keys = q.shape[-2], k.shape[-2]
    mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal and align == "end" else None
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None, **options)


KERNELS: Kernels = {
    "broadcast_to": torch.broadcast_to,
    "sum_to": lambda x, shape: x.sum_to_size(shape).to(x.dtype),
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "where": torch.where,
    "sum_axis": lambda x, axis: torch.sum(x, axis, dtype=x.dtype),
    "sum_axis_keep": lambda x, axis: torch.sum(x, axis, keepdim=True, dtype=x.dtype),
    "mean_axis": torch.mean,
    "max_axis": torch.amax,
    "reshape": torch.reshape,
    "permute": torch.permute,
    "flip": lambda x, axis: torch.flip(x, [axis]),
    "window": lambda x, start, size: x[box(start, ends(start, size))],
    "strided_slice": lambda x, start, stop, step: x[box(start, stop, step)],
    "place": _place,
    "concat": lambda x, y, axis: torch.cat([x, y], axis),
    "pad": Narrowed(_pad, "F.pad puts nothing between entries", {"requires": lambda between: between == 0}),
    "dot": torch.dot,
    "mv": torch.mv,
    "mtv": lambda w, g: torch.matmul(g, w),
    "outer": torch.outer,
    "frob": torch.tensordot,
    "matmul": torch.matmul,
    "mse": functional.mse_loss,
    "cross_entropy": functional.cross_entropy,
    "tile": torch.tile,
    "gather_rows": lambda x, rows: torch.index_select(x, 0, rows),
    "one_hot": Narrowed(
        lambda indices, depth: functional.one_hot(indices, depth).float(),
        "F.one_hot refuses a depth of 0",
        {"requires": lambda depth: depth >= 1},
    ),
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "logsumexp": torch.logsumexp,
    "identity": torch.clone,
    "copy_rows_to_tensor": lambda x, rows, row: torch.index_put(x, (rows.unique(),), row),
    "split": lambda x, lengths, axis: list(torch.split(x, lengths.tolist(), axis)),
    "split_equal": lambda x, parts, axis: list(torch.tensor_split(x, parts, axis)),
    "split_every": Narrowed(
        lambda x, length, axis: list(torch.split(x, length, axis)),
        "torch.split cuts an empty axis into one piece",
        {"requires": lambda x, axis: x.shape[axis % x.rank] >= 1},
    ),
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, x.shape[-1:], weight, eps),
    "attention": _attention,
    "grouped_attention": partial(_attention, enable_gqa=True),
    "cumsum": lambda x, axis: torch.cumsum(x, axis, dtype=x.dtype),
    "argmax": torch.argmax,
    "gather": lambda x, indices, axis: torch.gather(x, axis, indices),
    "scatter_add": lambda x, indices, updates, axis: torch.scatter_add(x, axis, indices, updates),
    "conv2d": Narrowed(
        lambda x, w, stride, padding: functional.conv2d(x, w, None, stride, padding),
        "F.conv2d needs a filter, a channel and a pixel",
        {"requires": lambda x, w: (x.shape[1:] >= 1) & (w.shape[0] >= 1)},
    ),
    **{
        name: Narrowed(getattr(functional, name), "pooling needs a channel", {"requires": lambda x: x.shape[1] >= 1})
        for name in ("max_pool2d", "avg_pool2d")
    },
    **{name: getattr(torch, name) for name in ("maximum", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh")},
    **{name: getattr(functional, name) for name in ("relu", "sigmoid", "gelu", "silu")},
}
