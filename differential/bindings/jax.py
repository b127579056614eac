"""JAX's kernels. The gradients are what `jax.vjp` makes of them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import config, lax, nn

from opsem.differential.bindings import Kernels, Narrowed, ends

ARRAYS = "jax"
UNSUPPORTED = r"does not accept dtype"


def without_tf32() -> None:
    config.update("jax_default_matmul_precision", "highest")  # type: ignore[no-untyped-call]


def _pad(x: Any, before: Any, after: Any, between: Any, value: Any) -> Any:
    return lax.pad(x, jnp.asarray(value, x.dtype), list(zip(before, after, between, strict=True)))


def _attention(q: Any, k: Any, v: Any, causal: bool, scale: float | None = None) -> Any:
    heads_inside = [jnp.swapaxes(each, -2, -3) for each in (q, k, v)]
    return jnp.swapaxes(nn.dot_product_attention(*heads_inside, is_causal=causal, scale=scale), -2, -3)


def _scatter_add(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    places = list(jnp.indices(indices.shape, sparse=True))
    places[axis] = indices
    return x.at[tuple(places)].add(updates)


def _max_pool2d(x: Any, size: Any, stride: Any) -> Any:
    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min
    return lax.reduce_window(x, x.dtype.type(lowest), lax.max, (1, 1, *size), (1, 1, *stride), "VALID")


_ATTENTION = Narrowed(
    _attention,
    "dot_product_attention needs a head, at most one more batch axis, and values as wide as the keys",
    {"requires": lambda q, k, v: (3 <= q.rank) & (q.rank <= 4) & (k.shape[-3] >= 1) & (k.shape == v.shape)},
)

KERNELS: Kernels = {
    "broadcast_to": jnp.broadcast_to,
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "where": jnp.where,
    "sum_axis": lambda x, axis: jnp.sum(x, axis, promote_integers=False),
    "sum_axis_keep": lambda x, axis: jnp.sum(x, axis, keepdims=True, promote_integers=False),
    "mean_axis": jnp.mean,
    "max_axis": jnp.max,
    "reshape": jnp.reshape,
    "permute": jnp.transpose,
    "flip": jnp.flip,
    "window": lambda x, start, size: lax.slice(x, start, ends(start, size)),
    "strided_slice": lax.slice,
    "place": lax.dynamic_update_slice,
    "concat": lambda x, y, axis: jnp.concatenate([x, y], axis),
    "pad": _pad,
    "dot": jnp.dot,
    "mv": jnp.matmul,
    "mtv": lambda w, g: jnp.matmul(g, w),
    "outer": jnp.outer,
    "frob": jnp.tensordot,
    "matmul": jnp.matmul,
    "tile": jnp.tile,
    "gather_rows": lambda x, rows: jnp.take(x, rows, axis=0),
    "one_hot": lambda indices, depth: nn.one_hot(indices, depth, dtype=jnp.float32),
    "softmax": nn.softmax,
    "log_softmax": nn.log_softmax,
    "logsumexp": nn.logsumexp,
    "identity": jnp.copy,
    "copy_rows_to_tensor": lambda x, rows, row: x.at[rows].set(row),
    "split": lambda x, lengths, axis: list(lax.split(x, lengths.tolist(), axis % x.ndim)),
    "split_equal": jnp.split,
    "attention": _ATTENTION,
    "grouped_attention": _ATTENTION,
    "cumsum": lambda x, axis: jnp.cumsum(x, axis, x.dtype),
    "argmax": jnp.argmax,
    "gather": jnp.take_along_axis,
    "scatter_add": _scatter_add,
    "conv2d": lambda x, w, stride, padding: lax.conv_general_dilated(x, w, stride, [(n, n) for n in padding]),
    "max_pool2d": _max_pool2d,
    **{name: getattr(jnp, name) for name in ("maximum", "exp", "log", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(nn, name) for name in ("relu", "sigmoid", "silu")},
    "rsqrt": lax.rsqrt,
    "gelu": lambda x: nn.gelu(x, approximate=False),
}
