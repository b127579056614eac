"""NumPy's kernels."""

from typing import Any

import numpy as np

from opsem.differential.bindings import Kernels, Narrowed, box, ends

ARRAYS = "numpy"
UNSUPPORTED = r"invalid data type for einsum|not supported for the input types"


def _place(x: Any, update: Any, start: Any) -> Any:
    out = x.copy()
    out[box(start, ends(start, update.shape))] = update
    return out


def _pad(x: Any, before: Any, after: Any, between: Any, value: Any) -> Any:
    return np.pad(x, list(zip(before, after, strict=True)), constant_values=value)


def _copy_rows(x: Any, rows: Any, row: Any) -> Any:
    out = x.copy()
    out[rows] = row
    return out


def _scatter_add(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    out, places = x.copy(), list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    np.add.at(out, tuple(places), updates)
    return out


KERNELS: Kernels = {
    "broadcast_to": np.broadcast_to,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "where": np.where,
    "sum_axis": lambda x, axis: np.sum(x, axis, dtype=x.dtype),
    "sum_axis_keep": lambda x, axis: np.sum(x, axis, dtype=x.dtype, keepdims=True),
    "mean_axis": np.mean,
    "max_axis": np.max,
    "reshape": np.reshape,
    "permute": np.transpose,
    "flip": np.flip,
    "window": lambda x, start, size: x[box(start, ends(start, size))],
    "strided_slice": lambda x, start, stop, step: x[box(start, stop, step)],
    "place": _place,
    "concat": lambda x, y, axis: np.concatenate([x, y], axis),
    "pad": Narrowed(
        _pad,
        "np.pad needs an axis, and puts nothing between entries",
        {"requires": lambda x, between: (x.rank >= 1) & (between == 0)},
    ),
    "dot": np.dot,
    "mv": np.matmul,
    "mtv": lambda w, g: np.matmul(g, w),
    "outer": np.outer,
    "frob": np.tensordot,
    "matmul": np.matmul,
    "tile": np.tile,
    "gather_rows": lambda x, rows: np.take(x, rows, axis=0),
    "identity": np.copy,
    "copy_rows_to_tensor": _copy_rows,
    "split": lambda x, lengths, axis: np.split(x, np.cumsum(lengths), axis)[:-1],
    "split_equal": np.split,
    "cumsum": lambda x, axis: np.cumsum(x, axis, x.dtype),
    "argmax": np.argmax,
    "gather": np.take_along_axis,
    "scatter_add": _scatter_add,
    **{name: getattr(np, name) for name in ("maximum", "exp", "log", "sqrt", "sin", "cos", "tanh")},
}
