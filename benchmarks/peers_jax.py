"""What an expert in JAX would write, under `jax.jit`.

A gradient is the jitted `jax.vjp`, from which XLA drops whatever part of the forward pass it does not need. An operator
whose result has a size that depends on data cannot be jitted, and has no peer here.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax, nn
from kernel_cases import arrays_in, on_arrays

from opsem.differential.bindings import function_for, own_kernels

BOUND = {name: function_for(name, "jax") for name in own_kernels("jax")}
_JITTED = {}

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")


def prepared(case, stored):
    """The call to time, or None."""
    kernel = globals().get(case.forward.name) or KERNELS.get(case.forward.name)
    if kernel is None:
        return None
    kernel = kernel if case.op is case.forward else _gradient(kernel)
    constants = {"lengths"} if case.forward.name in ("split", "batch_bucket_one_hot") else set()
    given = dict(zip([parameter.name for parameter in case.op.parameters], stored, strict=False))
    names = [name for name, value in given.items() if arrays_in(value) and name not in constants]
    fixed = {name: None if name in names else value for name, value in given.items()}

    @jax.jit
    def jitted(*arrays):  # JAX has no strides, so the view is taken in here, where XLA can fuse it
        args = fixed | dict(zip(names, on_arrays(case.viewed, arrays), strict=True))
        return on_arrays(jnp.copy, kernel(*args.values()))

    jitted = _JITTED.setdefault((case, *[str(given.get(name)) for name in constants]), jitted)  # one for all draws
    arrays = jax.block_until_ready(jax.device_put([given[name] for name in names]))
    if isinstance(jitted(*arrays), jax.Array):
        return lambda: jitted(*arrays).block_until_ready()
    return lambda: jax.block_until_ready(jitted(*arrays))


def _gradient(kernel):
    def gradient(dy, *args):
        varied = [k for k, x in enumerate(args) if hasattr(x, "shape") and jnp.issubdtype(x.dtype, jnp.floating)]

        def forward(*values):
            return kernel(*(dict(enumerate(args)) | dict(zip(varied, values, strict=True))).values())

        found = jax.vjp(forward, *[args[k] for k in varied])[1](dy)
        return found[0] if len(found) == 1 else found

    return gradient


def sum_to(x, shape):
    return x.sum([k for k, n in enumerate(shape) if n == 1], keepdims=True, promote_integers=False)


def tree_sum(x):
    while len(x) > 1:
        pairs = x[:-1:2] + x[1::2]
        x = jnp.append(pairs, x[-1:]) if len(x) % 2 else pairs
    return x[0]


def cross_entropy(x, labels):
    return (nn.logsumexp(x, 1) - jnp.take_along_axis(x, labels[:, None], 1)[:, 0]).mean()


def copy_rows_to_tensor(x, rows, row):
    return jnp.where(jnp.zeros(len(x), bool).at[rows].set(True)[:, None], row, x)


def batch_one_hot(x, lengths, values):
    return (jnp.repeat(x, lengths, 1, total_repeat_length=len(values)) == values).astype(x.dtype)


def batch_bucket_one_hot(x, lengths, boundaries):
    def column(values, own):
        buckets = (own.searchsorted(values) + own.searchsorted(values, "right")) // 2
        return nn.one_hot(buckets, len(own) + 1, dtype=x.dtype)

    return jnp.concatenate([*map(column, x.T, lax.split(boundaries, lengths.tolist()), strict=True)], 1)


def segment_one_hot(lengths, indices, depth):
    segments = jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=len(indices))
    return jnp.zeros((len(lengths), depth), jnp.float32).at[segments, indices].set(1)


def rms_norm(x, weight, eps):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def attention(q, k, v, causal):
    scores = q.reshape(*k.shape[:2], -1, *q.shape[2:]) @ k[:, :, None].mT / math.sqrt(q.shape[-1])
    scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf) if causal else scores
    return (nn.softmax(scores) @ v[:, :, None]).reshape(q.shape)


def rope(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def avg_pool2d(x, size, stride):
    return lax.reduce_window(x, x.dtype.type(0), lax.add, (1, 1, *size), (1, 1, *stride), "VALID") / math.prod(size)


KERNELS = {
    **BOUND,
    "mse": lambda x, target: ((x - target) ** 2).mean(),
    "split_every": lambda x, length, axis: jnp.split(x, [*range(length, x.shape[axis], length)], axis),
    "weighted_one_hot": lambda at, weights, depth: jnp.where(at[..., None] == jnp.arange(depth), weights[..., None], 0),
    "sequence_one_hot": lambda indices, lengths, depth: nn.one_hot(indices, depth, dtype=jnp.float32),
    "tempered_softmax": lambda x, t, axis: nn.softmax(x / t, axis),
    "layer_norm": lambda x, weight, bias, eps: rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias,
    "grouped_attention": attention,
    "swiglu": lambda a, b: nn.silu(a) * b,
}
