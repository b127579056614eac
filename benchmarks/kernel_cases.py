"""The arguments on which benchmarks/kernels.py times each operator."""

import math
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from opsem import ops
from opsem.reference.calls import Call
from opsem.reference.dtypes import accepted_dtypes
from opsem.spec import Gradient
from opsem.spec.adjoints import float_results

SHAPES = ("square", "tall", "wide", "odd", "deep")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
# How an array is stored, and the view of the stored array that has its elements.
LAYOUTS = {
    "contiguous": (lambda x: x, lambda stored: stored),
    "transposed": (lambda x: x.T.copy(), lambda stored: stored.T),
    "strided": (lambda x: np.repeat(x, 2, -1), lambda stored: stored[..., ::2]),
}
CONTRACTIONS = (
    *("matmul", "grouped_matmul", "conv2d"),
    *("attention", "grouped_attention", "varlen_attention", "paged_attention"),
)
"""The peers hand these to a BLAS, so they are also counted apart."""
SPELT = (
    *("write_paged_cache", "topk_routing", "gated_recurrence", "pack_int4", "unpack_int4"),
    *("quantize_int8", "dequantize_int8", "quantize_float8", "dequantize_float8"),
)
"""No library has a kernel for these. Their peers in NumPy and PyTorch are the spellings on their pages."""


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    shape: str = "square"
    dtype: str = "float32"
    layout: str = "contiguous"
    turn: int = 0
    """Successive turns go through an operator's forms: each axis, each kind of broadcast."""
    seed: int = 0

    @property
    def op(self):
        return getattr(ops, self.name)

    @property
    def forward(self):
        return self.op.of if isinstance(self.op, Gradient) else self.op

    @property
    def is_possible(self):
        if self.dtype.startswith("int") and (self.op is not self.forward or self.forward.name in CONTRACTIONS):
            return False
        if self.name == "max_pool2d_grad" and self.dtype.endswith("16"):
            return False  # ties are common, and each library has its own subgradient
        return self.dtype in accepted_dtypes(self.op.trace())

    def arguments(self, draw=0):
        """All contiguous: `stored` and `viewed` give them the layout. Each draw has other data."""
        data = Data(self, draw)
        args = ARGUMENTS[self.forward.name](data)
        if self.op is self.forward:
            return args
        trace = self.forward.trace()
        shapes = dict(zip(trace.results, Call(self.forward, *args).shapes(), strict=True))
        wanted = [shapes[result] for result in float_results(trace)]
        return (*[[data.real(*s) for s in each] if type(each) is list else data.real(*each) for each in wanted], *args)

    def stored(self, x):
        return LAYOUTS[self.layout][0](x) if x.ndim >= 2 else x

    def viewed(self, stored):
        return LAYOUTS[self.layout][1](stored) if stored.ndim >= 2 else stored


def on_arrays(function, value):
    if isinstance(value, list | tuple):
        return type(value)(on_arrays(function, each) for each in value)
    return function(value) if hasattr(value, "shape") else value


def arrays_in(value):
    if isinstance(value, list | tuple):
        return [array for each in value for array in arrays_in(each)]
    return [value] if hasattr(value, "shape") else []


def assigned(out, where, values):
    out[where] = values
    return out


def spaced(x, before, between):
    """Where the elements of x are, once it is padded."""
    return tuple(slice(a, a + (n - 1) * (b + 1) + 1, b + 1) for n, a, b in zip(x.shape, before, between, strict=True))


@cache
def _normals():
    """Drawn once: drawing for each case would take longer than the kernels do."""
    return np.random.default_rng(0).standard_normal((1 << 22) + 15, np.float32)


class Data:
    def __init__(self, case, draw):
        self.case = case
        self.rng = np.random.default_rng([case.seed, zlib.crc32(f"{case.forward.name} {case.shape}".encode())])
        self.size = case.size * (self.rng.uniform(0.7, 1.3) if case.seed else 1)
        self.shape = self.shaped(self.size)
        self.m, self.n, self.rank = math.prod(self.shape[:-1]), self.shape[-1], len(self.shape)
        self.axis = self.pick(-1, *range(self.rank - 1))
        self.values = np.random.default_rng([self.rng.integers(1 << 32), draw])

    def shaped(self, size):
        thin, skew = int(self.rng.choice([3, 4, 8, 16][: 2 if size < 1000 else 4])), self.rng.uniform(0.3, 0.7)
        sizes = {
            "square": [size**0.5] * 2,
            "tall": [size / thin, thin],
            "wide": [thin, size / thin],
            "odd": [int(size**skew) | 1, int(size ** (1 - skew)) | 1],
            "deep": [size ** (0.6 * skew), size**0.4, size ** (0.6 * (1 - skew))],
        }
        return tuple(max(3, round(each)) for each in sizes[self.case.shape])

    def pick(self, *forms):
        return forms[self.case.turn % len(forms)]

    def real(self, *shape):
        count, pool = math.prod(shape), _normals()
        start = self.values.integers(len(pool) // 2)
        drawn = pool[start : start + count]
        drawn = (drawn * 100 if self.case.dtype.startswith("int") else drawn).astype(self.case.dtype)
        return np.resize(drawn, shape).copy() if count < 1 << 16 else np.resize(drawn, shape)

    def x(self):
        return self.real(*self.shape)

    def positive(self, *shape):
        return (np.abs(self.real(*shape).astype(np.float32)) + 0.5).astype(self.case.dtype)

    def below(self, limit, *shape):
        return self.values.integers(limit, size=shape)

    def resized(self, size, axis=None):
        shape = list(self.shape)
        shape[self.axis if axis is None else axis] = size
        return tuple(shape)

    def partner(self):
        """The shape of a second operand: the same, a row or a column."""
        return self.pick(self.shape, self.shape[-1:], self.resized(1, -1))

    def lengths(self, total, count):
        return self.values.multinomial(total, np.full(count, 1 / count))

    def each(self, function):
        return tuple(map(function, self.shape))

    def images(self):
        planes = round(self.size**0.35)
        channels = min(planes, 16) // 2 * 2
        *rows, width = self.shaped(self.size / (planes // channels * channels))
        return planes // channels, channels, math.prod(rows), width


def _tile(d):
    reps = d.pick((2,) * d.rank, (1,) * (d.rank - 1) + (3,), (3,) + (1,) * (d.rank - 1))
    return d.real(*[size // count for size, count in zip(d.shape, reps, strict=True)]), reps


def _keyed(d):
    """Keys, values and a count of shards: single values in a few shards, or rows in many."""
    shape, shards = d.pick(((d.m * d.n,), 4), ((d.m, d.n), min(d.m, 64)))
    return d.below(1 << 40, shape[0]), d.real(*shape), shards


def _partition_by(d):
    keys, values, shards = _keyed(d)
    return keys % shards, values, shards


def _lengths_partition(d):
    keys, values, shards = _keyed(d)
    return d.lengths(len(keys), len(keys) // 32 + 1), keys, values, shards


def _gather_by_key(d):
    keys, values, shards = _keyed(d)
    return keys, [part.copy() for part in np.split(values, np.cumsum(np.bincount(keys % shards, None, shards))[:-1])]


def _columns(d):
    """How many slots each column of a batch gets."""
    count = min(32, d.n // 8 + 1)
    return d.lengths(max(d.n - 2 * count, 0), count) + 2


def _batch_one_hot(d):
    lengths = _columns(d)
    return d.below(lengths + 1, d.m, len(lengths)), lengths, np.concatenate([d.rng.permutation(n) for n in lengths])


def _batch_bucket_one_hot(d):
    lengths = _columns(d) - 1
    boundaries = np.concatenate([np.sort(d.real(n).astype(float)) for n in lengths]).astype(d.case.dtype)
    return d.real(d.m, len(lengths)), lengths, boundaries


def _padded_segment_one_hot(d):
    longest = min(d.m, 8)
    ids = np.repeat(np.arange(d.m // longest), longest - d.below(longest // 2, d.m // longest))
    return d.below(d.n, len(ids)), ids, d.n


def _attention(d, group=1):
    """The size counts the scores."""
    batch, heads, queries, keys = d.images()
    width = min(64, queries, keys)
    k, v = [d.real(batch, heads // group, keys, width) for _ in range(2)]
    return d.real(batch, heads, queries, width), k, v, d.pick(False, True)


def _varlen_attention(d):
    """The size counts the scores."""
    count, heads, length = 4, 2, max(2, round((d.size / 8) ** 0.5))
    starts = np.append(0, d.lengths(count * length, count).cumsum())
    q, k, v = [d.real(count * length, n, min(length, 32)) for n in (heads, 1, 1)]
    return q, k, v, starts, starts, d.pick(False, True)


def _paged_attention(d):
    """The size counts the elements of a cache."""
    width, size = min(64, round(d.size**0.25)), min(16, round(d.size**0.25))
    batch = columns = max(2, round((d.size / (2 * width * size)) ** 0.5))
    k, v = [d.real(batch * columns, size, 2, width) for _ in range(2)]
    table = d.rng.permutation(batch * columns).reshape(batch, columns)
    return d.real(batch, 4, width), k, v, table, columns * size - d.below(columns * size // 2, batch)


def _write_paged_cache(d):
    pages, size = d.m // min(d.m, 16), min(d.m, 16)
    slots = d.rng.permutation(pages * size)[: min(256, d.m // 4 + 1)]
    return d.real(pages, size, d.n), d.real(len(slots), d.n), slots


def _topk_routing(d):
    """No two logits of a token are equal, even in bfloat16."""
    experts = min(d.n, 64)
    logits = d.rng.permuted(np.tile(np.arange(experts) / 16, (d.m * d.n // experts, 1)), axis=1)
    return logits.astype(d.case.dtype), min(experts - 1, 8), d.pick(True, False)


def _grouped_matmul(d):
    return d.real(d.m, d.n), d.real(8, d.n, min(d.m, d.n, 128)), d.lengths(d.m, 8)


def _quantize(d):
    """Each block's peak is the greatest value of the format, so that no library's rounding of a scale shows."""
    block, x = min(d.n, 128), d.x()
    x[..., ::block] = 448 if "float8" in d.case.name else 127
    return x, block


def _dequantize(d, q):
    block = min(d.n, 128)
    return q, d.positive(*d.resized(-(-d.n // block), -1)), block


def _conv2d(d):
    x = d.real(*d.images())
    return x, d.real(min(x.shape[1], 8), x.shape[1], 3, 3), d.pick((1, 1), (2, 2)), (1, 1)


def _rope(d):
    half = (d.n + 1) // 2
    return d.real(*d.resized(2 * half, -1)), d.real(d.shape[-2], half), d.real(d.shape[-2], half)


def _all(names, arguments):
    return dict.fromkeys(names.split(), arguments)


ARGUMENTS = {
    **_all("identity relu exp sin cos tanh sigmoid gelu silu", lambda d: (d.x(),)),
    **_all("log sqrt rsqrt", lambda d: (d.positive(*d.shape),)),
    **_all("add sub mul maximum", lambda d: (d.x(), d.real(*d.partner()))),
    **_all("mse swiglu", lambda d: (d.x(), d.x())),
    **_all("sum_axis sum_axis_keep mean_axis max_axis argmax cumsum flip", lambda d: (d.x(), d.axis)),
    **_all("softmax log_softmax logsumexp", lambda d: (d.x(), d.axis)),
    **_all("max_pool2d avg_pool2d", lambda d: (d.real(*d.images()), d.pick((2, 2), (3, 3)), (2, 2))),
    "div": lambda d: (d.x(), d.positive(*d.partner())),
    "where": lambda d: (d.real(*d.shape) > 0, d.x(), d.real(*d.partner())),
    "broadcast_to": lambda d: (d.real(*d.resized(1)), d.shape),
    "sum_to": lambda d: (d.x(), d.resized(1)),
    "tree_sum": lambda d: (d.real(d.m * d.n),),
    "reshape": lambda d: (d.x(), (d.n, d.m)),
    "permute": lambda d: (d.x(), (1, 0) if d.rank == 2 else d.pick((2, 0, 1), (1, 0, 2), (0, 2, 1))),
    "window": lambda d: (d.x(), d.each(lambda n: n // 8), d.each(lambda n: n - n // 4 - 1)),
    "place": lambda d: (d.x(), d.real(*d.each(lambda n: n // 2)), d.each(lambda n: n // 4)),
    "concat": lambda d: (*[d.real(*d.resized(d.shape[d.axis] * k // 3)) for k in (1, 2)], d.axis),
    "dot": lambda d: (d.real(d.m * d.n), d.real(d.m * d.n)),
    "mv": lambda d: (d.real(d.m, d.n), d.real(d.n)),
    "mtv": lambda d: (d.real(d.m, d.n), d.real(d.m)),
    "outer": lambda d: (d.real(d.m), d.real(d.n)),
    "frob": lambda d: (d.real(d.m, d.n), d.real(d.m, d.n)),
    "cross_entropy": lambda d: (d.real(d.m, d.n), d.below(d.n, d.m)),
    "tile": _tile,
    "gather_rows": lambda d: (d.x(), d.below(d.shape[0], d.shape[0])),
    "copy_rows_to_tensor": lambda d: (d.real(d.m, d.n), d.below(d.m, d.m // 4 + 1), d.real(d.n)),
    "split": lambda d: (d.x(), d.lengths(d.shape[d.axis], 4), d.axis),
    "split_equal": lambda d: (d.real(*d.resized(d.shape[d.axis] // 3 * 3)), 3, d.axis),
    "split_every": lambda d: (d.x(), d.shape[d.axis] // 4 + 1, d.axis),
    "split_padded": lambda d: (d.real(d.m, d.n), d.below(d.n // 3 + 1, d.m, 3)),
    "partition_by": _partition_by,
    "partition": _keyed,
    "lengths_partition": _lengths_partition,
    "gather_by_key": _gather_by_key,
    "one_hot": lambda d: (d.below(d.n, *d.shape[:-1]), d.n),
    "weighted_one_hot": lambda d: (d.below(d.n, *d.shape[:-1]), d.real(*d.shape[:-1]), d.n),
    "batch_one_hot": _batch_one_hot,
    "batch_bucket_one_hot": _batch_bucket_one_hot,
    "segment_one_hot": lambda d: (d.lengths(2 * d.m, d.m), d.below(d.n, 2 * d.m), d.n),
    "sequence_one_hot": lambda d: (d.below(d.n, d.m), d.lengths(d.m, d.m // 8 + 1), d.n),
    "padded_segment_one_hot": _padded_segment_one_hot,
    "matmul": lambda d: (d.x(), d.real(d.n, min(d.m, d.n, 128))),
    "tempered_softmax": lambda d: (d.x(), 0.7, d.axis),
    "layer_norm": lambda d: (d.x(), d.real(d.n), d.real(d.n), 1e-5),
    "rms_norm": lambda d: (d.x(), d.real(d.n), 1e-5),
    "attention": _attention,
    "grouped_attention": lambda d: _attention(d, group=2),
    "rope": _rope,
    "gather": lambda d: (d.x(), d.below(d.shape[d.axis], *d.shape), d.axis),
    "scatter_add": lambda d: (d.x(), d.below(d.shape[d.axis], *d.shape), d.x(), d.axis),
    "strided_slice": lambda d: (d.x(), (1,) * d.rank, d.shape, d.pick((2,) * d.rank, (2,) + (1,) * (d.rank - 1))),
    "pad": lambda d: (
        d.real(*d.each(lambda n: n // d.pick(1, 2))),
        (1,) * d.rank,
        (0,) * (d.rank - 1) + (1,),
        (d.pick(0, 1),) * d.rank,
        2,
    ),
    "conv2d": _conv2d,
    "varlen_attention": _varlen_attention,
    "paged_attention": _paged_attention,
    "write_paged_cache": _write_paged_cache,
    "topk_routing": _topk_routing,
    "grouped_matmul": _grouped_matmul,
    "gated_recurrence": lambda d: (d.rng.uniform(0, 1, d.shape).astype(d.case.dtype), d.x(), d.axis),
    **_all("quantize_int8 quantize_float8", _quantize),
    "dequantize_int8": lambda d: _dequantize(d, d.below(256, *d.shape).astype("int8")),
    "dequantize_float8": lambda d: _dequantize(d, d.x().astype("float8_e4m3fn").astype(d.case.dtype)),
    "pack_int4": lambda d: ((d.below(16, *d.resized(d.n // 2 * 2, -1)) - 8).astype("int8"),),
    "unpack_int4": lambda d: (d.below(256, *d.shape).astype("uint8"),),
}


def box(start, stop, step=None):
    """An index that slices every axis. The ellipsis keeps a tensor of rank 0 a tensor."""
    return (*map(slice, start, stop, step or [1] * len(start), strict=True), ...)


def ends(start, size):
    return [a + b for a, b in zip(start, size, strict=True)]
