"""Splitting, partitioning, copying and one-hot encodings."""

import numpy as np

from corpus.entries import correct, faulty, widened
from corpus.parts import one_hot, packed
from opsem import ops


def starts(lengths):
    return np.cumsum(lengths) - lengths


def split(x, lengths, axis, begins=starts):
    return [x.take(np.arange(a, a + n), axis) for a, n in zip(begins(lengths), lengths, strict=True)]


def every(x, length, axis, count=lambda n, length: -(-n // length)):
    lines = np.moveaxis(x, axis, 0)
    return [np.moveaxis(lines[k * length : (k + 1) * length], 0, axis) for k in range(count(len(lines), length))]


def split_padded(x, lengths, blank=np.zeros, step=lambda row: starts(row)):
    out = blank((*lengths.shape, lengths.max(initial=0)), x.dtype)
    r, s, t = np.nonzero(np.arange(out.shape[2]) < lengths[..., None])
    out[r, s, t] = x[r, np.minimum(step(lengths)[r, s] + t, x.shape[1] - 1)]
    return out


def row_starts(lengths):
    return lengths.cumsum(1) - lengths


def dealt(ids, values, shards, kind="stable", counter=np.int64):
    counts = np.bincount(ids, minlength=shards).astype(counter)
    return np.split(values[np.argsort(ids, kind=kind)], np.cumsum(counts, dtype=np.int64)[:-1])


def by(shard_of, **how):
    return lambda keys, values, shards: dealt(shard_of(keys, shards), values, shards, **how)


def collected(keys, parts, shard_of=np.mod, invert=np.argsort):
    return np.concatenate(parts)[invert(np.argsort(shard_of(keys, len(parts)), kind="stable"))]


def segments(lengths):
    return np.repeat(np.arange(len(lengths)), lengths)


def by_search(lengths, side):
    return np.minimum(np.searchsorted(starts(lengths), np.arange(lengths.sum()), side), len(lengths)) - 1


def lengths_partition(lengths, keys, values, shards, segments=segments):
    counts = np.zeros((shards, len(lengths)), np.int64)
    np.add.at(counts, (keys % shards, segments(lengths)), 1)
    return list(counts), dealt(keys % shards, values, shards)


def stepping(lengths):
    """Moves on by one segment at each boundary, however many segments end there."""
    return segments(lengths[lengths > 0])


def copied(x, rows, row):
    x = x.copy()
    x[rows] = row
    return x


def copied_grad(dy, x, rows, row, listed=np.unique, fill=0):
    return copied(dy, rows if fill == 0 else rows[:0], 0), dy[listed(rows)].sum(0, dy.dtype)


def batch_one_hot(x, lengths, values, same=np.equal):
    return same(x[:, segments(lengths)], values).astype(x.dtype)


def first_match(x, lengths, values):
    hits = batch_one_hot(x, lengths, values).astype(bool)
    before = np.pad(hits.cumsum(1), [(0, 0), (1, 0)])[:, starts(lengths)[segments(lengths)]]
    return (hits & (hits.cumsum(1) - before == 1)).astype(x.dtype)


def bucketed(x, lengths, boundaries, bucket=lambda below, above, n: (below + n - above) // 2, whole=False):
    column = x[:, segments(lengths)]
    below, above = (
        np.diff(np.pad(hits.cumsum(1), [(0, 0), (1, 0)])[:, np.append(0, lengths.cumsum())])
        for edges in [np.sort(boundaries) if whole else boundaries]
        for hits in (edges < column, column < edges)
    )
    out = np.zeros((len(x), (lengths + 1).sum()), x.dtype)
    np.put_along_axis(out, starts(lengths + 1) + bucket(below, above, lengths), 1, 1)
    return out


def multi_hot(lengths, indices, depth, put=np.maximum, segments=segments):
    out = np.zeros((len(lengths), depth), np.float32)
    put.at(out, (segments(lengths), indices), 1)
    return out


def padded_hot(indices, ids, depth, dense=False, counter=np.int64):
    ids = np.unique(ids, return_inverse=True)[1] if dense else ids
    counts = np.bincount(ids)
    out = np.zeros((len(counts), counts.max(initial=0), depth), np.float32)
    out[ids, (np.arange(len(ids)) - starts(counts)[ids]).astype(counter), indices] = 1
    return out


def weighted(indices, weights, depth):
    return np.where(one_hot(indices, depth) > 0, weights[..., None], weights.dtype.type(0))


def as_in_c(keys, shards):
    return abs(np.fmod(keys, shards))


faulty("reads as contiguous", ops.identity, "float32", lambda x: packed(x).copy())
faulty("through float32", ops.identity, "int32 float64", lambda x: x.astype(np.float32).astype(x.dtype))
faulty("skips a repeated row", ops.copy_rows_to_tensor, "float32", lambda x, r, row: copied(x, r[: len(x)], row))
faulty("writes its input", ops.copy_rows_to_tensor, "float32", lambda x, r, row: x.__setitem__(r, row) or x)
faulty("repeats add", ops.copy_rows_to_tensor_grad, "float32", lambda *a: copied_grad(*a, listed=np.sort))
faulty("listed rows keep dy", ops.copy_rows_to_tensor_grad, "float32", lambda *a: copied_grad(*a, fill=1))
faulty("drops empty pieces", ops.split, "float32", lambda x, n, a: split(x, n[n > 0], a))
faulty("offsets in 16 bits", ops.split, "int8", lambda *a: split(*a, begins=lambda n: starts(n).astype(np.int16)))
faulty("lengths as contiguous", ops.split, "float32", lambda x, n, a: split(x, packed(n), a))
faulty(
    "joins on the last axis",
    ops.split_grad,
    "float32",
    lambda dy, x, n, a: np.concatenate([x.take([], a), *dy], a if x.ndim < 4 else -1),
)
faulty(
    "deals out in turn",
    ops.split_equal,
    "float32",
    lambda x, n, a: [x.take(np.arange(k, x.shape[a], n), a) for k in range(n)],
)
faulty("no short piece", ops.split_every, "float32", lambda *a: every(*a, count=lambda n, length: n // length))
faulty("an empty last piece", ops.split_every, "float32", lambda *a: every(*a, count=lambda n, size: n // size + 1))
faulty("padding unwritten", ops.split_padded, "float32", lambda x, n: split_padded(x, n, np.empty, row_starts))
faulty(
    "pieces at equal steps",
    ops.split_padded,
    "float32",
    lambda x, n: split_padded(x, n, step=lambda n: row_starts(np.full_like(n, n.max(initial=0)))),
)
faulty("unstable sort", ops.partition_by, "float32", lambda ids, v, n: dealt(ids, v, n, kind="quicksort"))
faulty("ids in 8 bits", ops.partition_by, "float32", lambda ids, v, n: dealt(ids.astype(np.uint8), v, n))
faulty("no empty last shards", ops.partition_by, "bool", lambda ids, v, n: dealt(ids, v, 1))
faulty("remainder as in C", ops.partition, "float32", by(as_in_c))
faulty("keys as unsigned", ops.partition, "float32", by(lambda k, n: (k.astype(np.uint64) % n).astype(int)))
faulty("keys in 32 bits", ops.partition, "float32", by(lambda k, n: k.astype(np.int32) % n))
faulty("keys through a float", ops.partition, "float32", by(lambda k, n: (k.astype(float) % n).astype(int)))
faulty("masks, as for a power of two", ops.partition, "float32", by(lambda k, n: k & (n - 1)))
faulty("counts in 15 bits", ops.partition, "float32", by(np.mod, counter=np.int16))
faulty("not inverted", ops.partition_grad, "float32", lambda dy, k, v, n: collected(k, dy, invert=lambda p: p))
faulty("skips empty segments", ops.lengths_partition, "float32", lambda *a: lengths_partition(*a, segments=stepping))
faulty("remainder as in C", ops.gather_by_key, "float32", lambda k, parts: collected(k, parts, as_in_c))
faulty("at most eight parts", ops.gather_by_key, "float32", lambda k, p: collected(k, p, lambda k, n: k % n % 8))
faulty(
    "unstable sort",
    ops.gather_by_key_grad,
    "float32",
    lambda dy, k, parts: dealt(k % len(parts), dy, len(parts), kind="quicksort"),
)
faulty("multiplies", ops.weighted_one_hot, "float32", lambda i, w, d: one_hot(i, d) * w[..., None])
faulty("first match only", ops.batch_one_hot, "int64 int32", first_match)
faulty(
    "compares as floats",
    ops.batch_one_hot,
    "int64",
    lambda *a: batch_one_hot(*a, same=lambda x, v: x.astype(float) == v.astype(float)),
)
faulty("upper bucket", ops.batch_bucket_one_hot, "float32", lambda *a: bucketed(*a, lambda b, above, n: n - above))
faulty("lower bucket", ops.batch_bucket_one_hot, "float32", lambda *a: bucketed(*a, lambda below, a, n: below))
faulty("rounds up", ops.batch_bucket_one_hot, "float32", lambda *a: bucketed(*a, lambda b, a, n: (b + n - a + 1) // 2))
faulty("sorts all columns as one", ops.batch_bucket_one_hot, "float32", lambda *a: bucketed(*a, whole=True))
faulty("counts repeats", ops.segment_one_hot, "float32", lambda *a: multi_hot(*a, put=np.add))
faulty("skips empty segments", ops.segment_one_hot, "float32", lambda *a: multi_hot(*a, segments=stepping))
faulty("index in 16 bits", ops.sequence_one_hot, "float32", lambda i, n, d: one_hot(i.astype(np.uint16), d))
faulty("closes gaps in the ids", ops.padded_segment_one_hot, "float32", lambda *a: padded_hot(*a, dense=True))
faulty("places in 8 bits", ops.padded_segment_one_hot, "float32", lambda *a: padded_hot(*a, counter=np.uint8))

correct("assigns", ops.copy_rows_to_tensor, "float32 bool", copied)
correct("distinct rows", ops.copy_rows_to_tensor_grad, "float32 float16", widened(copied_grad))
correct("by offsets", ops.split, "float32", split)
correct("joins", ops.split_grad, "float32", lambda dy, x, n, a: np.concatenate([x.take([], a), *dy], a))
correct("slices", ops.split_every, "bfloat16", every)
correct("scatters", ops.split_padded, "float32", lambda x, n: split_padded(x, n, step=row_starts))
correct("sorts", ops.partition, "float32 int8", by(np.mod))
correct("sorts", ops.partition_grad, "float32", lambda dy, k, v, n: collected(k, dy))
correct("searches", ops.lengths_partition, "float32", lambda *a: lengths_partition(*a, lambda n: by_search(n, "right")))
correct("sorts", ops.gather_by_key, "float32", collected)
correct("selects", ops.weighted_one_hot, "float32", weighted)
correct("compares", ops.batch_one_hot, "int64", batch_one_hot)
correct("counts", ops.batch_bucket_one_hot, "float32 float16", bucketed)
correct("scatters", ops.segment_one_hot, "float32", multi_hot)
correct("scatters", ops.padded_segment_one_hot, "float32", padded_hot)
