"""Laws of splitting, partitioning, copying and one-hot encoding, and of the workspace."""

from opsem.proofs.theorems.segments import offset_equal, offset_step
from opsem.spec import (
    Bool,
    Index,
    Indices,
    Int,
    Nat,
    Real,
    Row,
    Tensor,
    Tensors,
    axis_of,
    cast,
    count,
    entries_of,
    exists,
    for_all,
    have,
    implies,
    occurrences,
    offset,
    require,
    segment_of,
    sequence,
    sum_over,
    tensor,
    theorem,
    use,
    where,
)
from opsem.spec.operators.one_hot import (
    batch_bucket_one_hot,
    batch_one_hot,
    one_hot,
    padded_segment_one_hot,
    segment_one_hot,
    weighted_one_hot,
)
from opsem.spec.operators.partitions import gather_by_key, lengths_partition, partition, partition_by
from opsem.spec.operators.rows import copy_rows_to_tensor, gather_rows, identity
from opsem.spec.operators.splits import split, split_equal, split_every, split_padded
from opsem.spec.operators.windows import concat
from opsem.spec.theory.segments import end_to_end, segments_of
from opsem.spec.theory.workspaces import feed, fetch, has_blob, reset


def _require_keyed(keys: Indices, values: Tensor, shards: Int) -> Int:
    (n,) = keys.dims(1)
    require((shards >= 1) & (values.rank >= 1))
    require(values.shape[0] == n)
    return n


def _require_classes(indices: Indices, depth: Int) -> None:
    require((0 <= indices) & (indices < depth))


@theorem
def gather_by_key_partition(keys: Indices, values: Tensor, shards: Int) -> Bool:
    """gather_by_key undoes partition."""
    _require_keyed(keys, values, shards)
    return gather_by_key(keys, partition(keys, values, shards)) == values


@theorem
def partition_sizes(keys: Indices, values: Tensor, shards: Int) -> Bool:
    """The sizes of the shards add up to the number of keys."""
    n = _require_keyed(keys, values, shards)
    parts = partition(keys, values, shards)
    return sum_over(shards, lambda s: parts[s].shape[0]) == n


@theorem
def partition_keeps_order(keys: Indices, values: Tensor, shards: Int, s: Nat) -> Bool:
    """A shard holds the rows whose keys are its own, and in their order."""
    n = _require_keyed(keys, values, shards)
    require(s < shards)
    rows = partition(keys, tensor([n], lambda i: i[0]), shards)[s]
    size = rows.shape[0]
    return (
        (partition(keys, values, shards)[s] == gather_rows(values, rows))
        & for_all(size, lambda p: keys[rows[p]] % shards == s)
        & for_all(size - 1, lambda p: rows[p] < rows[p + 1])
    )


@theorem
def partition_by_remainder(keys: Indices, values: Tensor, shards: Int) -> Bool:
    """partition is partition_by with the remainders for ids."""
    _require_keyed(keys, values, shards)
    return partition(keys, values, shards) == partition_by(keys % shards, values, shards)


@theorem
def lengths_partition_lengths(lengths: Indices, keys: Indices, values: Tensor, shards: Int) -> Bool:
    """A segment's lengths in the shards add up to its length."""
    segments_of(lengths, _require_keyed(keys, values, shards), "the lengths add up to the number of keys")
    cut, _ = lengths_partition(lengths, keys, values, shards)
    return tensor(lengths.shape, lambda i: sum_over(shards, lambda s: cut[s][i])) == lengths


@theorem
def lengths_partition_parts(lengths: Indices, keys: Indices, values: Tensor, shards: Int) -> Bool:
    """Beside the lengths stands the plain partition."""
    segments_of(lengths, _require_keyed(keys, values, shards), "the lengths add up to the number of keys")
    return lengths_partition(lengths, keys, values, shards)[1] == partition(keys, values, shards)


@theorem
def end_to_end_pair(x: Tensor, y: Tensor, a: Nat) -> Bool:
    """For two tensors, end_to_end is concat."""
    require((a < x.rank) & (y.rank == x.rank))
    require(for_all(x.rank, lambda k: (k == a) | (x.shape[k] == y.shape[k])))
    return end_to_end([x, y], a) == concat(x, y, a)


@theorem
def concat_split(x: Tensor, lengths: Indices, axis: Int) -> Bool:
    """Concatenating a split gives the input."""
    a = axis_of(x, axis)
    require(segments_of(lengths, x.shape[a], "the lengths add up to the size of the axis").len >= 1)
    return end_to_end(split(x, lengths, axis), a) == x


@theorem
def split_empty_piece(x: Tensor, axis: Int) -> Bool:
    """A length may be 0. After an empty piece, the other is the whole."""
    size = x.shape[axis_of(x, axis)]
    return split(x, tensor([2], lambda i: i[0] * size), axis)[1] == x


def _sizes(pieces: Tensors, a: Int) -> Index:
    return sequence(pieces.len, lambda s: pieces[s].shape[a])


@theorem
def concat_split_equal(x: Tensor, parts: Int, axis: Int) -> Bool:
    """So does concatenating equal pieces."""
    a = axis_of(x, axis)
    require((parts >= 1) & (x.shape[a] % parts == 0))
    pieces = split_equal(x, parts, axis)
    use(for_all(parts + 1, lambda s: offset_equal(_sizes(pieces, a), s, x.shape[a] // parts)))
    return end_to_end(pieces, a) == x


@theorem
def concat_split_every(x: Tensor, length: Int, axis: Int) -> Bool:
    """So does concatenating pieces of one length."""
    a = axis_of(x, axis)
    require((length >= 1) & (x.shape[a] >= 1))
    pieces = split_every(x, length, axis)
    sizes = _sizes(pieces, a)
    have(for_all(sizes.len - 1, lambda s: sizes[s] == length))
    use(for_all(sizes.len, lambda s: offset_equal(sizes, s, length)), offset_step(sizes, sizes.len))
    have(offset(sizes, sizes.len) == x.shape[a])
    return end_to_end(pieces, a) == x


@theorem
def split_padded_row(x: Tensor, lengths: Indices, s: Nat) -> Bool:
    """For one row, a padded piece is the piece that split gives, and then zeros."""
    (n,) = x.dims(1)
    cuts = segments_of(lengths, n, "the lengths add up to the size of the axis")
    require(s < cuts.len)
    padded = split_padded(tensor([1, n], lambda i: x[i[1]]), tensor([1, cuts.len], lambda i: cuts[i[1]]))
    piece, longest = split(x, lengths, 0)[s], padded.shape[2]
    return (cuts[s] <= longest) & for_all(longest, lambda t: padded[0, s, t] == where(t < cuts[s], piece[t], 0))


@theorem
def split_padded_tight(x: Tensor, lengths: Indices) -> Bool:
    """There is no more padding than the longest piece needs."""
    (rows, n), (listed, pieces) = x.dims(2), lengths.dims(2)
    require((listed == rows) & (lengths >= 0))
    require(for_all(rows, lambda r: offset(sequence(pieces, lambda s: lengths[r, s]), pieces) <= n))
    longest = split_padded(x, lengths).shape[2]
    return (longest == 0) | exists(lengths.shape, lambda i: lengths[i] == longest)


@theorem
def identity_is_copy(x: Tensor) -> Bool:
    """A copy equals its source."""
    return identity(x) == x


def _require_written(x: Tensor, rows: Indices, row: Tensor) -> Int:
    n, width = x.dims(2)
    require((rows.rank == 1) & (0 <= rows) & (rows < n) & (row.shape == [width]))
    return width


@theorem
def copy_rows_twice(x: Tensor, rows: Indices, row: Tensor) -> Bool:
    """Writing the same rows twice changes nothing."""
    _require_written(x, rows, row)
    once = copy_rows_to_tensor(x, rows, row)
    return copy_rows_to_tensor(once, rows, row) == once


@theorem
def gather_copied_rows(x: Tensor, rows: Indices, row: Tensor) -> Bool:
    """Reading back the rows that were written gives the row, each time."""
    width = _require_written(x, rows, row)
    return gather_rows(copy_rows_to_tensor(x, rows, row), rows) == tensor([rows.shape[0], width], lambda i: row[i[1]])


@theorem
def copy_rows_keeps_others(x: Tensor, rows: Indices, row: Tensor, r: Nat) -> Bool:
    """A row that is not listed stays."""
    width = _require_written(x, rows, row)
    require((r < x.shape[0]) & for_all(rows.shape[0], lambda k: rows[k] != r))
    return for_all(width, lambda c: copy_rows_to_tensor(x, rows, row)[r, c] == x[r, c])


@theorem
def weighted_one_hot_scales(indices: Indices, weights: Tensor, depth: Nat) -> Bool:
    """Each row is the one-hot row times its weight."""
    require(weights.shape == indices.shape)
    _require_classes(indices, depth)
    plain = one_hot(indices, depth)
    return weighted_one_hot(indices, weights, depth) == tensor(plain.shape, lambda i: plain[i] * weights[i[:-1]])


def _require_columns(x: Tensor, lengths: Indices, table: Tensor, r: Int, c: Int) -> Index:
    (rows, columns), (total,) = x.dims(2), table.dims(1)
    require((lengths.shape == [columns]) & (r < rows) & (c < columns))
    return segments_of(lengths, total, "the lengths add up")


@theorem
def batch_one_hot_column(x: Tensor, lengths: Indices, values: Tensor, r: Nat, c: Nat, t: Nat) -> Bool:
    """A column is compared with each element of its own dictionary."""
    cuts = _require_columns(x, lengths, values, r, c)
    require(t < cuts[c])
    q = offset(cuts, c) + t
    return batch_one_hot(x, lengths, values)[r, q] == where(x[r, c] == values[q], 1, 0)


def _bucketed(x: Tensor, lengths: Indices, boundaries: Tensor, r: Int, c: Int) -> tuple[Row, Row]:
    """One column's boundaries, and its slots in one row of the result."""
    cuts = _require_columns(x, lengths, boundaries, r, c)
    require(lengths >= 1)

    def own(k: Int) -> Row:
        return sequence(cuts[k], lambda t: boundaries[offset(cuts, k) + t])

    require(for_all(cuts.len, lambda k: for_all(cuts[k] - 1, lambda t: own(k)[t] <= own(k)[t + 1])))
    encoded = batch_bucket_one_hot(x, lengths, boundaries)
    return own(c), sequence(cuts[c] + 1, lambda t: encoded[r, offset(cuts + 1, c) + t])


def _bucket(value: Real, b: Row) -> Int:
    return (count(b.len, lambda t: b[t] < value) + b.len - count(b.len, lambda t: value < b[t])) // 2


@theorem
def bucket_slot(x: Tensor, lengths: Indices, boundaries: Tensor, r: Nat, c: Nat, t: Nat) -> Bool:
    """Each column has its own slots, and its 1 is halfway between the boundaries below and those not above."""
    own, slots = _bucketed(x, lengths, boundaries, r, c)
    require(t < slots.len)
    widths = entries_of(lengths) + 1
    have(segment_of(widths, offset(widths, c) + t) == c)
    return slots[t] == where(t == _bucket(x[r, c], own), 1, 0)


@theorem
def bucket_one_per_column(x: Tensor, lengths: Indices, boundaries: Tensor, r: Nat, c: Nat) -> Bool:
    """A row has exactly one 1 among the slots of each column, and zeros in the others."""
    own, slots = _bucketed(x, lengths, boundaries, r, c)
    hot = _bucket(x[r, c], own)
    have((0 <= hot) & (hot < slots.len))
    use(for_all(slots.len, lambda t: bucket_slot(x, lengths, boundaries, r, c, t)))
    return (0 <= hot) & (hot < slots.len) & for_all(slots.len, lambda t: slots[t] == where(t == hot, 1, 0))


@theorem
def segment_one_hot_members(lengths: Indices, indices: Indices, depth: Nat, s: Nat, c: Nat) -> Bool:
    """A segment's row has a 1 at just the indices that the segment holds."""
    cuts = segments_of(lengths, indices.dims(1)[0], "the lengths add up")
    _require_classes(indices, depth)
    require((s < cuts.len) & (c < depth))
    held = exists(cuts[s], lambda t: indices[offset(cuts, s) + t] == c)
    return segment_one_hot(lengths, indices, depth)[s, c] == cast(held, "float32")


def _require_segment_ids(indices: Indices, segment_ids: Indices, depth: Int) -> Index:
    (n,), ids = indices.dims(1), entries_of(segment_ids)
    require((ids.len == n) & (segment_ids >= 0))
    require(for_all(n, lambda a: for_all(n, lambda b: implies(a <= b, ids[a] <= ids[b]))), "the ids are sorted")
    _require_classes(indices, depth)
    return ids


@theorem
def padded_segment_one_hot_rows(indices: Indices, segment_ids: Indices, depth: Nat, k: Nat, c: Nat) -> Bool:
    """An index's one-hot row stands in its segment, after those of the earlier indices there."""
    ids = _require_segment_ids(indices, segment_ids, depth)
    require((k < ids.len) & (c < depth))
    earlier = occurrences(ids, ids[k], k)
    return padded_segment_one_hot(indices, segment_ids, depth)[ids[k], earlier, c] == one_hot(indices, depth)[k, c]


@theorem
def padded_segment_one_hot_padding(indices: Indices, segment_ids: Indices, depth: Nat) -> Bool:
    """Past a segment's own length there are only zeros."""
    ids = _require_segment_ids(indices, segment_ids, depth)
    encoded = padded_segment_one_hot(indices, segment_ids, depth)
    return for_all(encoded.shape, lambda i: implies(i[1] >= occurrences(ids, i[0], ids.len), encoded[i] == 0))


@theorem
def padded_segment_one_hot_tight(indices: Indices, segment_ids: Indices, depth: Nat) -> Bool:
    """The last segment is not empty, and some segment has no padding."""
    ids = _require_segment_ids(indices, segment_ids, depth)
    n, shape = ids.len, padded_segment_one_hot(indices, segment_ids, depth).shape
    is_filled = exists(n, lambda k: occurrences(ids, ids[k], n) == shape[1])
    return where(n == 0, shape[:2] == 0, (ids[-1] == shape[0] - 1) & is_filled)


@theorem
def has_blob_feed(names: Index, blobs: Tensors, name: Int, blob: Tensor, other: Int) -> Bool:
    """A feed adds its own name, and no other."""
    require(blobs.len == names.len)
    return has_blob(feed(names, blobs, name, blob)[0], other) == ((other == name) | has_blob(names, other))


@theorem
def fetch_feed(names: Index, blobs: Tensors, name: Int, blob: Tensor) -> Bool:
    """A fetch returns the last feed."""
    require(blobs.len == names.len)
    return fetch(*feed(names, blobs, name, blob), name) == blob


@theorem
def fetch_other_feed(names: Index, blobs: Tensors, name: Int, blob: Tensor, other: Int) -> Bool:
    """A feed changes no other name."""
    require((blobs.len == names.len) & has_blob(names, other) & (other != name))
    return fetch(*feed(names, blobs, name, blob), other) == fetch(names, blobs, other)


@theorem
def reset_empties(names: Index, blobs: Tensors, name: Int) -> Bool:
    """After a reset no name is there."""
    return ~has_blob(reset(names, blobs)[0], name)
