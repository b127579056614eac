"""Every catalogue operator and gradient against PyTorch or NumPy, at every small rank and size."""

import math
import random

import ml_dtypes
import numpy as np
import pytest

from opsem import ops
from opsem.reference.calls import Call, evaluate
from opsem.reference.dtypes import accepted_dtypes, result_dtypes

torch = pytest.importorskip("torch")
F = torch.nn.functional
E4M3 = ml_dtypes.float8_e4m3fn


class Draw:
    def __init__(self, seed, large):
        self.random, self.rng, self.large = random.Random(seed), np.random.default_rng(seed), large

    def size(self, least=0):
        return self.random.randint(33, 45) if self.large else self.random.choice([0, 1, 1, 2, 3, 4][least:])

    def shape(self, least_rank=0, least=0):
        return tuple(self.size(least) for _ in range(2 if self.large else self.random.randint(least_rank, 3)))

    def array(self, shape):
        x = np.asarray(self.rng.standard_normal(shape))
        layout = self.random.randrange(4) if x.ndim else 0
        if layout == 1:
            return np.asfortranarray(x)
        return np.flip(x) if layout == 2 else np.repeat(x, 2, -1)[..., ::2] if layout == 3 else x

    def thinned(self, shape):
        return tuple(self.random.choice([n, n, 1]) for n in shape[self.random.randint(0, len(shape)) :])

    def below(self, sizes):
        return tuple(self.random.randint(0, n) for n in sizes)

    def with_axis(self, least=0):
        shape = self.shape(1, least)
        return self.array(shape), self.random.randrange(-len(shape), len(shape))

    def pair(self):
        shape = self.shape()
        return self.array(self.thinned(shape)), self.array(self.thinned(shape))


def box(start, size):
    return tuple(slice(a, a + n) for a, n in zip(start, size, strict=True))


def place(x, update, start):
    out = x.clone()
    out[box(start, update.shape)] = update
    return out


def pad(x, before, after, between, value):
    inner = [n + max(n - 1, 0) * gap for n, gap in zip(x.shape, between, strict=True)]
    out = torch.full([sum(parts) for parts in zip(before, inner, after, strict=True)], value, dtype=x.dtype)
    out[tuple(slice(a, a + n, gap + 1) for a, n, gap in zip(before, inner, between, strict=True))] = x
    return out


def tree_sum(x):
    cells = list(x)
    while len(cells) > 1:
        cells = [sum(cells[k : k + 2]) for k in range(0, len(cells), 2)]
    return cells[0]


def windowed(d):
    shape = d.shape()
    start = d.below(shape)
    return d.array(shape), start, d.below(np.subtract(shape, start).tolist())


def sliced(d):
    x, start, size = windowed(d)
    return x, start, tuple(np.add(start, size).tolist()), tuple(d.random.randint(1, 3) for _ in start)


def concatenated(d):
    x, axis = d.with_axis()
    shape = list(x.shape)
    shape[axis] = d.size()
    return x, d.array(shape), axis


def multiplied(d):
    batch, (m, k, n) = d.shape()[: 1 if d.large else 2], (d.size() for _ in range(3))
    return d.array((*d.thinned(batch), m, k)), d.array((*d.thinned(batch), k, n))


def two(d, shape):
    return d.array(shape), d.array(shape)


def along(function, least=0):
    return function, lambda d: d.with_axis(least)


def small(d, x):
    return d.below([2] * x.ndim)


def lengths(d, count, least=0):
    return d.rng.integers(least, 4, size=count)


def rows_of(d, count, shape=None):
    return d.array((count, *(d.shape()[:1] if shape is None else shape)))


def keyed(d):
    return (keys := d.rng.integers(-9, 9, size=d.size())), rows_of(d, len(keys)), d.size(1)


def partition(keys, values, shards):
    return [values[keys % shards == s] for s in range(shards)]


def lengths_partition(lengths, keys, values, shards):
    owners = torch.repeat_interleave(lengths)
    counts = [torch.bincount(part, minlength=len(lengths)) for part in partition(keys, owners, shards)]
    return counts, partition(keys, values, shards)


def gather_by_key(keys, parts):
    return torch.cat(parts)[(keys % len(parts)).argsort(stable=True).argsort()]


def resized(d, size):
    x, axis = d.with_axis()
    shape = list(x.shape)
    shape[axis] = size
    return d.array(shape), axis


def cut_up(d, total, how):
    x, axis = resized(d, total)
    return x, how, axis


def pieces(x, lengths, axis):
    return [x.narrow(axis, sum(lengths[:k]), n) for k, n in enumerate(lengths)]


def split_every(x, length, axis):
    return pieces(x, [min(length, x.shape[axis] - k) for k in range(0, x.shape[axis], length)], axis)


def split_padded(x, lengths):
    out = x.new_zeros(*lengths.shape, max(lengths.flatten().tolist(), default=0)) + 0 * x.sum()
    for r, row in enumerate(lengths.tolist()):
        for p, piece in enumerate(pieces(x[r], row, 0)):
            out[r, p, : len(piece)] = piece
    return out


def one_hot(indices, depth):
    return (indices[..., None] == torch.arange(depth)).float()


def classes(d, shape):
    return np.asarray(d.rng.integers(depth := d.size(1), size=shape)), depth


def columns(d, least):
    counts = lengths(d, d.size(), least)
    table = np.concatenate([[], *[np.sort(d.rng.integers(4, size=n)) for n in counts]])
    return d.rng.integers(4, size=(d.size(), len(counts))).astype(float), counts, table


def by_column(encode):
    def encoded(x, lengths, table):
        tables = pieces(table.detach(), lengths.tolist(), 0)
        return torch.cat([x.detach()[:, :0], *[encode(x.detach()[:, c], own) for c, own in enumerate(tables)]], 1)

    return encoded


def bucket(column, edges):
    ends = [torch.searchsorted(edges, column.contiguous(), side=side) for side in ("left", "right")]
    return one_hot(sum(ends) // 2, len(edges) + 1)


def segment_one_hot(lengths, indices, depth):
    return torch.zeros(len(lengths), depth).index_put((torch.repeat_interleave(lengths), indices), torch.tensor(1.0))


def padded_segment_one_hot(indices, ids, depth):
    sizes = torch.bincount(ids).tolist()
    rows = pieces(one_hot(indices, depth), sizes, 0)
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) if rows else torch.zeros(0, 0, depth)


def indexed(d):
    x, axis = d.with_axis(1)
    shape = list(x.shape)
    shape[axis] = d.size()
    return x, d.rng.integers(x.shape[axis], size=shape), axis


def normed(d, tables):
    return (x := d.array(d.shape(1, 1))), *[d.array(x.shape[-1]) for _ in range(tables)], 1e-3


def attended(d, heads=(), groups=()):
    batch, keys, width = d.shape()[: 0 if d.large else 2], d.size(1), d.size(1)
    shapes = (*heads, d.size(), width), (*groups, keys, width), (*groups, keys, d.size())
    return *[d.array((*batch, *shape)) for shape in shapes], d.random.random() < 0.5


def attention(q, k, v, causal, scale=None, align="start"):
    if q.ndim > 2 and q.shape[-3] != k.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    m, n = q.shape[-2], k.shape[-2]
    mask = torch.ones(m, n, dtype=bool).tril(n - m if align == "end" else 0) if causal else None
    if not (q.numel() and v.numel()):
        return q @ k.mT @ v
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def rope(x, cos, sin):
    half = cos.shape[-1]
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)


def image(d):
    window, stride = ((d.random.randint(1, 3), d.random.randint(1, 3)) for _ in range(2))
    return d.array((2, d.random.randint(1, 3), window[0] + d.size(), window[1] + d.size())), window, stride


def filtered(d):
    x, window, stride = image(d)
    return x, d.array((d.size(1), x.shape[1], *window)), stride, d.below([2, 2])


def ragged_heads(d, count):
    """A query for each of `count` tokens, and a way to draw keys and values that suit them."""
    groups, widths = d.random.randint(1, 2), (d.random.randint(1, 4), d.random.randint(0, 3))
    q = d.array((count, groups * d.random.randint(1, 2), widths[0]))
    return q, lambda *slots: [d.array((*slots, groups, width)) for width in widths]


def end_to_end(d):
    count = d.size()
    starts = [np.append(0, lengths(d, count).cumsum()) for _ in "qk"]
    q, keys_and_values = ragged_heads(d, starts[0][-1])
    return q, *keys_and_values(starts[1][-1]), *starts, d.random.random() < 0.5


@torch.no_grad()
def varlen_attention(q, k, v, starts_q, starts_k, causal):
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    for a, b, c, e in zip(starts_q, starts_q[1:], starts_k, starts_k[1:], strict=False):
        own = [x.transpose(0, 1) for x in (q[a:b], k[c:e], v[c:e])]
        out[a:b] = attention(*own, causal, align="end").transpose(0, 1)
    return out


def paged(d):
    (q, caches), pages, size = ragged_heads(d, batch := d.size()), d.size(1), d.size(1)
    return q, *caches(pages, size), d.rng.integers(pages, size=(batch, 3)), d.rng.integers(3 * size + 1, size=batch)


def paged_attention(q, k_cache, v_cache, table, seq_lens):
    kept = torch.arange(table.shape[1] * k_cache.shape[1]) < seq_lens[:, None]
    k, v = (cache[table].flatten(1, 2)[kept] for cache in (k_cache, v_cache))
    return varlen_attention(q, k, v, range(len(q) + 1), [0, *seq_lens.cumsum(0)], False)


def slotted(d):
    cache = d.array((d.size(), d.size(), *d.shape()[:1]))
    slots = d.rng.permutation([-1, -1, *range(cache.shape[0] * cache.shape[1])])[: d.size()]
    return cache, d.array((len(slots), *cache.shape[2:])), slots


@torch.no_grad()
def write_paged_cache(cache, x, slots):
    return cache.flatten(0, 1).index_copy(0, slots[slots >= 0], x[slots >= 0]).view(cache.shape)


def topk_routing(logits, k, renormalize):
    top, ids = logits.detach().topk(k)
    return top.softmax(1) if renormalize else logits.detach().softmax(1).gather(1, ids), ids


def grouped(d):
    sizes, inputs = lengths(d, d.size()), d.size()
    return d.array((sizes.sum(), inputs)), d.array((len(sizes), inputs, d.size())), sizes


@torch.no_grad()
def gated_recurrence(gates, x, axis):
    decay = gates.cumprod(axis)
    return decay * (x / decay).cumsum(axis)


def blocked(d):
    return d.array(d.shape(1)), d.random.randint(1, 5)


def quantize(greatest, rounded):
    def quantized(x, block):
        peaks = [part.abs().amax(-1, keepdim=True) for part in x.detach().split(block, -1) if part.shape[-1]]
        scales = (torch.cat([x.detach()[..., :0], *peaks], -1) / greatest).float()
        return rounded(x.detach() / scales.repeat_interleave(block, -1)[..., : x.shape[-1]]), scales

    return quantized


def with_scales(d, stored):
    x, block = blocked(d)
    return stored(np.asarray(20 * x)), d.array((*x.shape[:-1], -(-x.shape[-1] // block))), block


@torch.no_grad()
def dequantize(q, scales, block):
    return q * scales.repeat_interleave(block, -1)[..., : q.shape[-1]]


def unpack_int4(packed):
    return torch.stack([packed << 4, packed], -1).flatten(-2).view(torch.int8) >> 4


CASES = {
    "varlen_attention": (varlen_attention, end_to_end),
    "paged_attention": (paged_attention, paged),
    "write_paged_cache": (write_paged_cache, slotted),
    "topk_routing": (
        topk_routing,
        lambda d: (d.array((d.size(), n := d.size(1))), d.random.randint(1, n), d.random.random() < 0.5),
    ),
    "grouped_matmul": (lambda x, w, sizes: torch.einsum("ri,rio->ro", x, w.repeat_interleave(sizes, 0)), grouped),
    "gated_recurrence": (gated_recurrence, lambda d: (*two(d, s := d.shape(1)), d.random.randrange(-len(s), len(s)))),
    "quantize_int8": (quantize(127, lambda y: y.round().to(torch.int8)), blocked),
    "quantize_float8": (quantize(448, lambda y: y.to(torch.float8_e4m3fn)), blocked),
    "dequantize_int8": (dequantize, lambda d: with_scales(d, lambda x: x.astype("int8"))),
    "dequantize_float8": (dequantize, lambda d: with_scales(d, lambda x: x.astype(E4M3).astype(float))),
    "pack_int4": (
        lambda x: (x[..., ::2] % 16 + x[..., 1::2] % 16 * 16).to(torch.uint8),
        lambda d: (d.rng.integers(-8, 8, (*d.shape()[1:], 2 * d.size())),),
    ),
    "unpack_int4": (unpack_int4, lambda d: (d.rng.integers(256, size=d.shape(1), dtype="uint8"),)),
    **{name: (getattr(torch, name), lambda d: (d.array(d.shape()),)) for name in ("exp", "sin", "cos", "tanh")},
    **{name: (getattr(F, name), lambda d: (d.array(d.shape()),)) for name in ("relu", "sigmoid", "gelu", "silu")},
    **{name: (getattr(torch, name), lambda d: (abs(d.array(d.shape())),)) for name in ("log", "sqrt", "rsqrt")},
    "maximum": (torch.maximum, Draw.pair),
    "swiglu": (lambda a, b: F.silu(a) * b, lambda d: two(d, d.shape())),
    "identity": (torch.clone, lambda d: (d.array(d.shape()),)),
    "copy_rows_to_tensor": (
        lambda x, rows, row: x.index_put((rows.unique(),), row),
        lambda d: (d.array((m := d.size(1), n := d.size())), d.rng.integers(m, size=d.size()), d.array(n)),
    ),
    "split": (lambda x, n, axis: pieces(x, n.tolist(), axis), lambda d: cut_up(d, sum(n := lengths(d, d.size(1))), n)),
    "split_equal": (lambda *args: list(torch.tensor_split(*args)), lambda d: cut_up(d, (n := d.size(1)) * d.size(), n)),
    "split_every": (split_every, lambda d: cut_up(d, d.size(1), d.random.randint(1, 3))),
    "split_padded": (split_padded, lambda d: (d.array((m := d.size(), 3 * (p := d.size()))), lengths(d, (m, p)))),
    "partition": (partition, keyed),
    "partition_by": (partition, lambda d: ((k := keyed(d))[0] % k[2], *k[1:])),
    "lengths_partition": (
        lengths_partition,
        lambda d: (np.diff([0, *sorted(d.below([n := len((k := keyed(d))[0])] * 3)), n]), *k),
    ),
    "gather_by_key": (gather_by_key, lambda d: ((k := keyed(d))[0], partition(*k))),
    "weighted_one_hot": (
        lambda i, weights, depth: one_hot(i, depth) * weights[..., None],
        lambda d: ((c := classes(d, d.shape()))[0], d.array(c[0].shape), c[1]),
    ),
    "batch_one_hot": (by_column(lambda column, values: column[:, None] == values), lambda d: columns(d, 0)),
    "batch_bucket_one_hot": (by_column(bucket), lambda d: columns(d, 1)),
    "segment_one_hot": (segment_one_hot, lambda d: (n := lengths(d, d.size()), *classes(d, n.sum()))),
    "sequence_one_hot": (
        lambda indices, _, depth: one_hot(indices, depth),
        lambda d: ((c := classes(d, (n := lengths(d, d.size())).sum()))[0], n, c[1]),
    ),
    "padded_segment_one_hot": (
        padded_segment_one_hot,
        lambda d: ((c := classes(d, d.size()))[0], lengths(d, len(c[0])).cumsum() // 2, c[1]),
    ),
    "tempered_softmax": (lambda x, t, axis: (x / t).softmax(axis), lambda d: ((a := d.with_axis(1))[0], 0.3, a[1])),
    "layer_norm": (lambda x, *rest: F.layer_norm(x, x.shape[-1:], *rest), lambda d: normed(d, 2)),
    "rms_norm": (lambda x, *rest: F.rms_norm(x, x.shape[-1:], *rest), lambda d: normed(d, 1)),
    "attention": (attention, attended),
    "grouped_attention": (
        attention,
        lambda d: attended(d, [(n := d.random.randint(1, 2)) * d.random.randint(1, 3)], [n]),
    ),
    "rope": (rope, lambda d: (d.array((*(s := d.shape()), 2 * (n := d.size()))), *two(d, (*d.thinned(s), n)))),
    "cumsum": along(torch.cumsum),
    "argmax": (torch.argmax, lambda d: (np.rint((a := d.with_axis(1))[0]), a[1])),
    "gather": (lambda x, indices, axis: x.gather(axis, indices) + 0 * x.sum(), indexed),
    "scatter_add": (
        lambda x, indices, updates, axis: x.scatter_add(axis, indices, updates),
        lambda d: (*(i := indexed(d))[:2], d.array(i[1].shape), i[2]),
    ),
    "conv2d": (lambda x, w, stride, padding: F.conv2d(x, w, None, stride, padding), filtered),
    "max_pool2d": (F.max_pool2d, image),
    "avg_pool2d": (F.avg_pool2d, image),
    "add": (torch.add, Draw.pair),
    "sub": (torch.sub, Draw.pair),
    "mul": (torch.mul, Draw.pair),
    "div": (torch.div, Draw.pair),
    "where": (torch.where, lambda d: (d.array(d.thinned(s := d.shape())) > 0, d.array(d.thinned(s)), d.array(s))),
    "broadcast_to": (torch.broadcast_to, lambda d: (d.array(d.thinned(s := d.shape())), s)),
    "sum_to": (torch.Tensor.sum_to_size, lambda d: (d.array(s := d.shape()), d.thinned(s))),
    "reshape": (torch.reshape, lambda d: (d.array(s := d.shape()), d.random.choice([s[::-1], (math.prod(s), 1)]))),
    "permute": (torch.permute, lambda d: (d.array(s := d.shape()), d.random.sample(range(len(s)), len(s)))),
    "flip": along(lambda x, axis: x.flip(axis)),
    "mv": (torch.mv, lambda d: (d.array((d.size(), n := d.size())), d.array(n))),
    "mtv": (lambda w, g: w.T @ g, lambda d: (d.array((m := d.size(), d.size())), d.array(m))),
    "outer": (torch.outer, lambda d: (d.array(d.size()), d.array(d.size()))),
    "dot": (torch.dot, lambda d: two(d, d.size())),
    "frob": (lambda a, b: (a * b).sum(), lambda d: two(d, (d.size(), d.size()))),
    "matmul": (torch.matmul, multiplied),
    "mse": (lambda x, y: ((x - y) ** 2).mean(), lambda d: two(d, d.shape())),
    "cross_entropy": (
        torch.nn.functional.cross_entropy,
        lambda d: (d.array((n := d.size(), c := d.size(1))), d.rng.integers(c, size=n)),
    ),
    "one_hot": (one_hot, lambda d: classes(d, d.shape())),
    "sum_axis": along(torch.sum),
    "sum_axis_keep": along(lambda x, axis: x.sum(axis, keepdim=True)),
    "mean_axis": along(torch.mean),
    "max_axis": along(torch.amax, 1),
    "softmax": along(torch.softmax, 1),
    "log_softmax": along(torch.log_softmax, 1),
    "logsumexp": along(torch.logsumexp, 1),
    "tree_sum": (tree_sum, lambda d: (d.array(d.size(1) + d.size()),)),
    "gather_rows": (lambda x, r: x[r], lambda d: (d.array(s := d.shape(1, 1)), d.rng.integers(s[0], size=d.size()))),
    "tile": (torch.tile, lambda d: (x := d.array(d.shape()), small(d, x))),
    "window": (lambda x, start, size: x[box(start, size)], windowed),
    "place": (place, lambda d: ((w := windowed(d))[0], d.array(w[2]), w[1])),
    "concat": (lambda x, y, axis: torch.cat([x, y], axis), concatenated),
    "strided_slice": (lambda x, *bounds: x[tuple(map(slice, *bounds, strict=True))], sliced),
    "pad": (pad, lambda d: (x := d.array(d.shape()), small(d, x), small(d, x), small(d, x), 1.5)),
}


def mapped(change, value):
    return type(value)(mapped(change, part) for part in value) if isinstance(value, list | tuple) else change(value)


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]


def as_torch(value):
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return torch.tensor(value.copy(), requires_grad=value.dtype.kind == "f")


def assert_matches(definition, args, expected, **options):
    call = Call(definition, *args, **options)
    found = call.evaluate()
    found = found if isinstance(found, tuple) else (found,)
    assert call.shapes() == mapped(lambda wanted: tuple(wanted.shape), expected)
    for result, dtype in zip(found, result_dtypes(call.trace, call.dtype), strict=True):
        assert all(array.dtype == dtype for array in leaves(result))
    for array, wanted in zip(leaves(found), leaves(expected), strict=True):
        if wanted.dtype is torch.float8_e4m3fn:
            np.testing.assert_array_equal(array.view("uint8"), wanted.view(torch.uint8).numpy(), strict=True)
        else:
            np.testing.assert_allclose(array, wanted.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)
        assert array.flags.writeable
        assert not any(np.may_share_memory(array, arg) for arg in leaves(args) if isinstance(arg, np.ndarray))
    return call, found[0]


def assert_agrees(name, function, args, draw, **options):
    given = mapped(as_torch, args)
    expected = function(*given, **options)
    expected = expected if isinstance(expected, tuple) else (expected,)
    call, found = assert_matches(getattr(ops, name), args, expected, **options)
    position, found = (len(found) - 1, found[-1]) if isinstance(found, list) else (0, found)
    if draw.large and found.size:
        points = [tuple(draw.random.randrange(n) for n in found.shape) for _ in range(3)]
        chosen = call.entries(points, position=position)
        np.testing.assert_allclose(
            np.asarray(chosen, float), [float(found[point]) for point in points], rtol=1e-9, atol=1e-11
        )
    if leaves(expected)[-1].requires_grad:
        dy = mapped(lambda y: draw.array(tuple(y.shape)), expected[-1])
        torch.autograd.backward(leaves(expected[-1]), leaves(mapped(lambda part: torch.tensor(part.copy()), dy)))
        inputs = tuple(arg for arg in given if any(getattr(x, "requires_grad", False) for x in leaves(arg)))
        assert_matches(getattr(ops, f"{name}_grad"), (dy, *args), mapped(lambda x: x.grad, inputs), **options)


@pytest.mark.parametrize("name", CASES)
def test_operator_and_gradient_agree_with_pytorch(name, as_if_large):
    function, arguments = CASES[name]
    for seed in range(10):
        if seed == 8:
            as_if_large(piece=4096)
        draw = Draw(seed, large=seed >= 7)
        assert_agrees(name, function, arguments(draw), draw)


def test_every_operator_has_a_case():
    assert {name for name in ops.__all__ if not name.endswith("_grad")} == CASES.keys()


@pytest.mark.parametrize(
    "name",
    sorted(CASES.keys() & {name.removesuffix("_grad") for name in ops.__all__ if "_grad" in name} - {"tree_sum"}),
)
def test_each_dtype_gives_the_float64_result_rounded(name):
    op, args = getattr(ops, name), CASES[name][1](Draw(9, large=True))
    args = [2 if isinstance(arg, float) else arg for arg in args]

    def converted(values, dtype):
        def convert(value):
            is_real = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
            return np.asarray(np.rint(8 * value).astype(int).astype(dtype)) if is_real else value

        return mapped(convert, values)

    y = evaluate(op, *args)
    dy = mapped(np.ones_like, y[-1] if isinstance(y, tuple) else y)
    for definition, given in [(op, args), (op.gradient, [dy, *args])]:
        wide = evaluate(definition, *converted(given, "float64"))
        for dtype in ("float32", "float16", "bfloat16", "int32"):
            if dtype in accepted_dtypes(definition.trace()):
                for a, b in zip(leaves(evaluate(definition, *converted(given, dtype))), leaves(wide), strict=True):
                    assert a.dtype == (dtype if b.dtype.kind == "f" else b.dtype)
                    with np.errstate(over="ignore"):
                        np.testing.assert_array_equal(a.astype(float), b.astype(a.dtype).astype(float))


@pytest.mark.parametrize("name", ["attention", "grouped_attention"])
@pytest.mark.parametrize("queries", [2, 5])
def test_attention_may_line_up_with_the_last_key(name, queries):
    draw = Draw(0, large=False)
    args = draw.array((2, queries, 4)), draw.array((2, 3, 4)), draw.array((2, 3, 2)), True
    assert_agrees(name, attention, args, draw, scale=0.7, align="end")


def test_argmax_takes_the_first_nan():
    assert evaluate(ops.argmax, [[1, np.nan, np.inf, np.nan], [-np.inf] * 4], 1).tolist() == [1, 0]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options_choose_the_trace(reduction):
    draw = Draw(0, large=False)
    args = draw.array((4, 3)), np.array([2, -100, 0, 2])
    assert_agrees("cross_entropy", CASES["cross_entropy"][0], args, draw, ignore_index=-100, reduction=reduction)


def test_equal_maxima_share_the_gradient():
    assert evaluate(ops.max_axis_grad, [6.0], [[1.0, 3.0, 3.0]], 1).tolist() == [[0, 3, 3]]


@pytest.mark.parametrize("shape", [(1500, 3), (2, 1024, 5)])
def test_many_short_rows_are_folded_whole(shape):
    x = np.random.default_rng(0).integers(-999, 999, shape).astype("float32")
    for op, function in ((ops.sum_axis, np.sum), (ops.max_axis, np.max), (ops.argmax, np.argmax)):
        np.testing.assert_array_equal(evaluate(op, x, -2), function(x, -2), strict=True)


def test_long_lists_of_boundaries_are_searched():
    rng = np.random.default_rng(0)
    x, cuts = rng.integers(900, size=(3, 2)) + 0.5, [np.arange(900.0), np.arange(0.0, 1800, 2)]
    y = evaluate(ops.batch_bucket_one_hot, x, [900, 900], np.concatenate(cuts))
    wanted = np.stack([cuts[0].searchsorted(x[:, 0]), 901 + cuts[1].searchsorted(x[:, 1])], 1)
    assert y.nonzero()[1].tolist() == wanted.ravel().tolist()
