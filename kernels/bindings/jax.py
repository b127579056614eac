"""JAX's kernels. The gradients are what `jax.vjp` makes of them."""

from typing import Any

import jax.numpy as jnp
from jax import lax, nn

from opsem.kernels.bindings import Kernels, ends

ARRAYS = "jax"
UNSUPPORTED = r"does not accept dtype"


def _pad(x: Any, before: Any, after: Any, between: Any, value: Any) -> Any:
    return lax.pad(x, jnp.asarray(value, x.dtype), list(zip(before, after, between, strict=True)))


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
}
