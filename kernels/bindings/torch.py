"""PyTorch's kernels. The gradients are what its autograd makes of them."""

from typing import Any

import torch
from torch.nn import functional

from opsem.kernels.bindings import Kernels, Narrowed, box, ends

ARRAYS = "torch"
UNSUPPORTED = r"not implemented for '"


def _place(x: Any, update: Any, start: Any) -> Any:
    out = x.clone()
    out[box(start, ends(start, update.shape))] = update
    return out


def _pad(x: Any, before: Any, after: Any, between: Any, value: Any) -> Any:
    return functional.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], value=value)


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
}
