"""Broadcasting, reductions, products and softmax, with each kind of fault in turn."""

import math

import ml_dtypes
import numpy as np
import own_operators as own

from corpus.entries import FLOATS, HALVES, correct, faulty, on_rows, reduced, widened
from corpus.parts import (
    assigned,
    attention,
    erf,
    first,
    in_order,
    logsumexp,
    max_grad,
    mean,
    one_hot,
    online_softmax,
    overruns,
    packed,
    padded,
    remembering,
    reusing,
    rows_at,
    scattered,
    shifts_its_input,
    softmax,
    split_k,
    sum_to,
    tanh_gelu,
    tf32,
    total,
    tree,
    unwritten_tail,
    unzeroed,
    welford_norm,
    whole_blocks,
)
from opsem import ops

# Strides or offset ignored
faulty("reads as contiguous", ops.tile, "float32 int8 bool", lambda x, reps: np.tile(packed(x), reps))
faulty("second operand as contiguous", ops.mul, "float64 int32", lambda x, y: x * packed(y))
faulty("ignores a negative stride", ops.flip, "float16", lambda x, a: x if x.strides[a] < 0 else np.flip(x, a))
faulty(
    "stride 0 as size 1",
    ops.sum_axis,
    "float32",
    lambda x, a: x.take(0, a) if x.size and not x.strides[a] else total(x, a),
)
faulty("indices as contiguous", ops.gather_rows, "float32", lambda x, rows: rows_at(x, packed(rows)))
# Empty and rank 0
faulty("empty mean is 0", ops.mean_axis, "float32", lambda x, a: x.sum(a) / max(x.shape[a], 1))
faulty("count 0 as 1", ops.tile, "float32", lambda x, reps: np.tile(x, [max(n, 1) for n in reps]))
faulty("rank 0 becomes 1", ops.add, "int64", lambda x, y: np.ascontiguousarray(x + y))
faulty("empty contraction unwritten", ops.mv, "float32", lambda w, x: w @ x if len(x) else np.empty(len(w), x.dtype))
faulty("reshapes by -1", ops.softmax, "float32", on_rows(lambda x: softmax(x.reshape(*x.shape[:-1], -1))))
# Broadcast or gradient rule
faulty("broadcast repeats flat", ops.broadcast_to, "float32 bool", lambda x, shape: np.resize(x, shape))
faulty("operands swapped when y is larger", ops.sub, "int16", lambda x, y: x - y if x.size >= y.size else y - x)
faulty(
    "dy taken as constant", ops.sum_axis_grad, "float32", lambda dy, x, a: np.full_like(x, dy.flat[0] if dy.size else 0)
)
faulty("inner axes picked, not summed", ops.sum_to, "float32", lambda x, s: sum_to(x[(..., *[slice(n) for n in s])], s))
faulty(
    "y squared", ops.div_grad, "float32", lambda dy, x, y: (sum_to(dy / y, x.shape), sum_to(-dy * x / (y * y), y.shape))
)
faulty("each tie gets it all", ops.max_axis_grad, FLOATS, lambda dy, x, a: max_grad(dy, x, a, lambda m, _: m))
faulty("0/0 at the kink", own.relu.gradient, "float32", lambda dy, x: dy * (0.5 + 0.5 * x / abs(x)))
# Axis handling
faulty("negative axis as the last", ops.sum_axis, "float32 uint8", lambda x, a: total(x, max(a, -1)))
faulty("inverse permutation", ops.permute, "float32", lambda x, perm: x.transpose(np.argsort(perm)))
faulty("middle axes of rank 4", ops.flip, "float32", lambda x, a: np.flip(x, 1 if x.ndim == 4 and a == 2 else a))
# Block size and tail
faulty("drops a tail", ops.sum_axis, FLOATS + " int32", reduced(lambda x: total(whole_blocks(x, 128), -1)))
faulty(
    "drops the last of very many",
    ops.sum_axis,
    FLOATS,
    reduced(lambda x: x[..., : max(65536, x.shape[-1] - 1)].sum(-1)),
)
faulty(
    "mean drops a tail", ops.mean_axis, "float32", reduced(lambda x: whole_blocks(x, 64, 8192).sum(-1) / x.shape[-1])
)
faulty("pads with zeros", ops.max_axis, FLOATS + " int8", reduced(lambda x: padded(x, 32).max(-1)))
faulty("softmax pads with zeros", ops.softmax, FLOATS, on_rows(lambda x: softmax(padded(x, 256))[..., : x.shape[-1]]))
faulty(
    "peak of the first block",
    ops.softmax,
    "float32",
    on_rows(lambda x: softmax(x, x[..., :1024].max(-1, keepdims=True))),
)
faulty("loses a full block", ops.dot, "float32", lambda x, y: x[256:] @ y[256:] if len(x) % 256 == 0 else x @ y)
faulty("corner tile", ops.matmul, FLOATS, widened(lambda a, b: a @ b * (1 - (min(a.shape[-2], b.shape[-1]) > 64))))
faulty("never rescales", ops.softmax, "float32 bfloat16", on_rows(lambda x: online_softmax(x, rescales=False)))
faulty("mask off by one", own.causal_attention, FLOATS, widened(lambda q, k, v: attention(q, k, v, diagonal=1)))
# Narrow accumulator, hidden down-cast
faulty("sums in half", ops.sum_axis, HALVES, lambda x, a: in_order(np.moveaxis(x, a, -1)))
faulty("sums outer axes in half", ops.sum_axis, "float16", np.sum)
faulty("partial products in half", ops.matmul, "float16", widened(lambda a, b: split_k(a, b, np.float16)))
faulty(
    "mass in half",
    ops.log_softmax,
    "float16",
    on_rows(
        lambda x: (z := x - x.max(-1, keepdims=True)) - np.log(np.exp(z).sum(-1, keepdims=True).astype(np.float16))
    ),
)
faulty("through float16", ops.sum_axis, "float32", lambda x, a: np.where(abs(x) < 6e4, x.astype(np.float16), x).sum(a))
faulty("through float32", ops.softmax, "float64", on_rows(lambda x: softmax(x.astype(np.float32))))
faulty("TF32 unannounced", ops.matmul, "float32", lambda a, b: tf32(a) @ tf32(b))
faulty(
    "truncates",
    ops.mul,
    "bfloat16",
    widened(lambda x, y: (np.asarray(x * y).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)),
)
faulty("another order", ops.tree_sum, "float32", np.sum)
faulty("tree in float32", ops.tree_sum, "float16", lambda x: tree(x, np.float32))
faulty("tanh form", own.gelu, "float32 float64", tanh_gelu)
faulty("tanh form, fused", own.gelu, HALVES, widened(tanh_gelu), precision="fused")
faulty(
    "squares in half",
    own.rms,
    "float16",
    lambda x, eps: (x / np.sqrt(mean((x * x).astype(np.float32)) + eps)).astype(x.dtype),
)
# Integers through a float
faulty("through float64", ops.sum_axis, "int64 uint64", lambda x, a: x.sum(a, np.float64).astype(x.dtype))
faulty("through float32", ops.max_axis, "int32", lambda x, a: x.astype(np.float32).max(a).astype(x.dtype))
faulty(
    "saturates",
    ops.add,
    "int8 uint16",
    lambda x, y: np.clip(x.astype(int) + y, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype),
)
faulty("keys through a float", own.shard_of, "float32", lambda keys, n: (keys.astype(float) % n).astype(np.int64))
# Narrow index arithmetic
faulty("rows in 8 bits", ops.gather_rows, "float32", lambda x, rows: rows_at(x, rows.astype(np.uint8)))
faulty("rows in 16 bits", ops.gather_rows, "float32 bool", lambda x, rows: rows_at(x, rows.astype(np.uint16)))
faulty("depth in 15 bits", ops.one_hot, "float32", lambda indices, depth: one_hot(indices.astype(np.int16), depth))
faulty(
    "offsets in the index dtype",
    ops.gather_rows,
    "float32",
    lambda x, rows: (
        x.ravel()[(rows * rows.dtype.type(x.shape[1] % 128))[:, None] + np.arange(x.shape[1])]
        if x.ndim == 2 and x.shape[1] < 128
        else rows_at(x, rows)
    ),
    index_dtypes=["int8"],
)
# Duplicates, order, ties
faulty("duplicates overwrite", ops.gather_rows_grad, FLOATS, widened(assigned))
faulty(
    "races when long",
    ops.gather_rows_grad,
    "float32",
    lambda dy, x, rows: (scattered if len(rows) < 5000 else assigned)(dy, x, rows),
)
faulty("remainder as in C", own.shard_of, "float32", lambda keys, n: np.fmod(keys, n))
faulty("boundary on the wrong side", own.buckets, "float32 int32", lambda x, b: (b <= x[..., None]).sum(-1))
faulty(
    "empty segments", own.segment_sums, "float32", lambda x, o: np.add.reduceat(np.append(x, x.dtype.type(0)), o)[:-1]
)
faulty("drops empty pieces", own.pieces, "float32", lambda x, n: [p for p in np.split(x, np.cumsum(n))[:-1] if len(p)])
# NaN, infinities, -0
faulty("skips NaN", ops.max_axis, FLOATS, reduced(lambda x: np.fmax.reduce(x, -1)))
faulty(
    "skips NaN when long",
    ops.max_axis,
    "float32",
    reduced(lambda x: (np.fmax if x.shape[-1] >= 4096 else np.maximum).reduce(x, -1)),
)
faulty("starts at the least finite", ops.max_axis, "float32", lambda x, a: x.max(a, initial=np.finfo(x.dtype).min))
faulty("adds 0", ops.tile, FLOATS, lambda x, reps: np.tile(x, reps) + x.dtype.type(0))
faulty("blends", ops.where, "float32", lambda mask, x, y: mask * x + ~mask * y)
faulty("NaN becomes 0", own.relu, "float32", lambda x: np.where(x > 0, x, 0))
faulty(
    "all masked gives NaN",
    ops.logsumexp,
    "float32",
    reduced(lambda x: np.log(np.exp(x - x.max(-1, keepdims=True)).sum(-1)) + x.max(-1)),
)
faulty("first block masked", ops.softmax, "float32", on_rows(lambda x: online_softmax(x, guards=False)))
# Unstable formula
faulty("no shift", ops.softmax, FLOATS, on_rows(lambda x: softmax(x, 0)))
faulty("log of softmax", ops.log_softmax, FLOATS, on_rows(lambda x: np.log(softmax(x))))
faulty(
    "one-pass variance",
    own.norm,
    "float32 float64",
    lambda x, w, eps: (x - mean(x)) / np.sqrt(abs(mean(x * x) - mean(x) ** 2) + eps) * w,
)
faulty("eps outside", own.rms, FLOATS, widened(lambda x, eps: x / (np.sqrt(mean(x * x)) + eps)))
faulty("expanded square", ops.mse, "float32", lambda x, t: (x * x - 2 * x * t + t * t).sum() / np.float32(x.size))
faulty("overflows", own.sigmoid, "float32", lambda x: np.exp(x) / (1 + np.exp(x)))
# Unwritten output, stray writes
faulty("tail unwritten", ops.add, "float32 int32", unwritten_tail)
faulty("never zeroed", ops.one_hot, "float32", unzeroed)
faulty("adds into out", ops.mv, "float32 int64", lambda w, x, out: np.add(out, w @ x, out=out), out=True)
faulty("writes past the end", ops.add, "float32", overruns, out=True)
# Input changed, state kept
faulty("shifts its input", ops.softmax, "float32", on_rows(shifts_its_input))
faulty("caches by shape", ops.mv, "float32", remembering())
faulty("reuses its buffer", ops.outer, "float32", reusing())
# Wrong shape or dtype, exception
faulty("keeps the axis", ops.sum_axis, "float32", lambda x, a: x.sum(a, keepdims=x.ndim == 1))
faulty("promotes", ops.sum_axis, "int32", np.sum)
faulty("returns a float64", ops.one_hot, "float32", lambda indices, depth: one_hot(indices, depth).astype(float))
faulty("at most four axes", ops.permute, "float32", lambda x, perm: x.transpose(perm[:4]))
# Missing validation
faulty("negative rows wrap", ops.gather_rows, "float32", rows_at, validation=True)

correct("NumPy's", ops.tile, FLOATS + " int8 uint64 bool", np.tile)
correct("by a gather", ops.flip, "float32 bool", lambda x, a: x.take(np.arange(x.shape[a])[::-1], a))
correct("in order", ops.sum_axis, FLOATS + " int8 int64", reduced(in_order))
correct("backward", ops.sum_axis, "float32", reduced(lambda x: in_order(x[..., ::-1])))
correct("sorted", ops.sum_axis, "float32", reduced(lambda x: in_order(np.sort(x))))
correct("in float64", ops.sum_axis, "float32", lambda x, a: x.sum(a, np.float64).astype(x.dtype))
correct("in half, and says so", ops.sum_axis, "float16", np.sum, precision="float16")
correct(
    "each term scaled",
    ops.mean_axis,
    FLOATS,
    reduced(lambda x: in_order(x / x.shape[-1]) if x.shape[-1] else mean(x)[..., 0]),
)
correct(
    "axis by axis",
    ops.sum_to,
    FLOATS,
    lambda x, s: widened(sum_to)(widened(total)(x, tuple(range(x.ndim - len(s)))), s),
)
correct(
    "by the reciprocal",
    ops.div,
    FLOATS,
    lambda x, y: np.where(abs(y) < 1e-30, x / y, widened(lambda a, b: a * (1 / b))(x, y)),
)
correct("pairs", ops.tree_sum, FLOATS, tree)
correct("split K", ops.matmul, FLOATS + " int32", widened(split_k))
correct(
    "products rounded",
    ops.dot,
    HALVES,
    lambda x, y: (x * y).astype(np.float32).sum().astype(x.dtype),
    requires=lambda x, y: (abs(x) <= 200) & (abs(y) <= 200),
)
correct("TF32, and says so", ops.matmul, "float32", lambda a, b: tf32(a) @ tf32(b), precision="tf32")
correct("into out", ops.mv, "float32", lambda w, x, out: np.matmul(w, x, out=out), out=True)
correct("in place", ops.add, "float32", lambda x, y: np.add(x, y, out=x), inplace="x")
correct("online", ops.softmax, FLOATS, on_rows(online_softmax))
correct(
    "base 2",
    ops.softmax,
    FLOATS,
    on_rows(
        lambda x: (
            (e := np.exp2((z := x * math.log2(math.e)) - z.max(-1, keepdims=True))) * (1 / e.sum(-1, keepdims=True))
        )
    ),
)
correct("exp(x - lse)", ops.softmax, FLOATS, on_rows(lambda x: np.exp(x - logsumexp(x)[..., None])))
correct("x - lse", ops.log_softmax, FLOATS, on_rows(lambda x: x - logsumexp(x)[..., None]))
correct("by logaddexp", ops.logsumexp, "float32 bfloat16", reduced(lambda x: np.logaddexp.reduce(x.astype(float), -1)))
correct(
    "multiplied out",
    ops.softmax_grad,
    FLOATS,
    widened(lambda dy, x, a: (g := dy * (y := on_rows(softmax)(x, a))) - y * g.sum(a, keepdims=True)),
)
correct("first of the ties", ops.max_axis_grad, FLOATS, lambda dy, x, a: max_grad(dy, x, a, first))
correct("0 at the kink", own.relu.gradient, "float32 float16", lambda dy, x: dy * (x > 0))
correct("1 at the kink", own.relu.gradient, "float32", lambda dy, x: np.where(x >= 0, dy, 0))
correct("add.at", ops.gather_rows_grad, FLOATS, widened(scattered))
correct("Welford", own.norm, FLOATS, widened(welford_norm))
correct("by the reciprocal root", own.rms, FLOATS, widened(lambda x, eps: x * (mean(x * x) + eps) ** -0.5))
correct("scaled queries", own.causal_attention, "float32 float64", attention)
correct(
    "weights rounded, fused",
    own.causal_attention,
    "bfloat16",
    widened(lambda q, k, v: attention(q, k, v, through=ml_dtypes.bfloat16)),
    precision="fused",
)
correct("by tanh", own.sigmoid, FLOATS, widened(lambda x: 0.5 + 0.5 * np.tanh(x / 2)))
correct(
    "from the output",
    own.sigmoid.gradient,
    FLOATS,
    lambda dy, x: dy * (y := widened(lambda z: 1 / (1 + np.exp(-z)))(x)) * (x.dtype.type(1) - y),
)
correct(
    "erf last", own.gelu, "float32 float16", widened(lambda x: x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))), max_size=300
)
correct("in order", own.running_sum, "float32 bfloat16 int16", on_rows(lambda x: np.cumsum(x, -1, x.dtype)))
correct(
    "by the reciprocal", own.quantised, "float32", lambda x, scale: np.clip(x * (1 / scale), -128, 127).astype(np.int8)
)
correct("by search", own.buckets, "float32", lambda x, b: np.where(np.isnan(x), 0, np.searchsorted(b, x)))
correct(
    "by masks",
    own.interleaved,
    "float32",
    lambda keys, parts: np.concatenate(parts)[np.argsort(np.argsort(keys % len(parts), kind="stable"))],
)
