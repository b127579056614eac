"""One-hot encodings."""

from opsem.spec import (
    Index,
    Indices,
    Int,
    Real,
    Tensor,
    cast,
    count,
    entries_of,
    exists,
    for_all,
    gradient,
    join,
    max_over,
    nth,
    occurrences,
    offset,
    operator,
    require,
    segment_of,
    tensor,
    where,
)
from opsem.spec.theory.segments import segments_of


def _require_classes(indices: Indices, depth: Int) -> None:
    require(depth >= 0, "the depth is not negative")
    require((0 <= indices) & (indices < depth), "each index is below the depth")


@operator
def one_hot(indices: Indices, depth: Int) -> Tensor:
    """A new last axis of float32 zeros, with a 1 at each index.

    It turns labels or categories into numbers that a linear layer or a loss can take.

    Args:
        indices: the classes to encode.
        depth: the number of classes.

    Returns:
        out: a one-hot row for each index.

    Example:
        one_hot(indices=[2, 0, 2], depth=4)
    """
    _require_classes(indices, depth)
    return tensor(join(indices.shape, depth), lambda i: cast(indices[i[:-1]] == i[-1], "float32"))


@operator
def weighted_one_hot(indices: Indices, weights: Tensor, depth: Int) -> Tensor:
    """A new last axis of zeros, with each index's weight at that index.

    It makes a sparse feature with a value dense, such as the gate of a chosen expert.

    Args:
        indices: the classes to encode.
        weights: for each index, the value that takes the place of 1.
        depth: the number of classes.

    Returns:
        out: a row for each index.

    Example:
        weighted_one_hot(indices=[2, 0, 2], weights=[0.5, 3, -1], depth=4)
    """
    require(weights.shape == indices.shape, "one weight for each index")
    _require_classes(indices, depth)
    return tensor(join(indices.shape, depth), lambda i: where(indices[i[:-1]] == i[-1], weights[i[:-1]], 0))


@gradient(weighted_one_hot)
def weighted_one_hot_grad(dy: Tensor, indices: Indices, weights: Tensor, depth: Int) -> Tensor:
    """dy at each index."""
    return tensor(weights.shape, lambda j: dy[join(j, indices[j])])


def _columns(x: Tensor, lengths: Indices, table: Tensor, noun: str) -> tuple[Int, Index]:
    """The number of rows, and the lengths that cut the table into a part for each column."""
    (rows, columns), (total,) = x.dims(2), table.dims(1)
    require(lengths.shape == [columns], "one length for each column")
    return rows, segments_of(lengths, total, f"the lengths add up to the number of {noun}")


@operator
def batch_one_hot(x: Tensor, lengths: Indices, values: Tensor) -> Tensor:
    """Each column of x compared with its own dictionary. The lengths cut the values into the dictionaries.

    It encodes a table of categorical features at once. A value that its dictionary lacks gives only zeros.

    Args:
        x: the features, as [rows, columns].
        lengths: the size of each column's dictionary.
        values: the dictionaries, end to end.

    Returns:
        out: for each row, the encodings of its columns, side by side.

    Example:
        batch_one_hot(x=[[1, 20], [2, 30], [7, 10]], lengths=[2, 3], values=[1, 2, 10, 20, 30])
    """
    rows, cuts = _columns(x, lengths, values, "values")
    return tensor([rows, values.shape[0]], lambda i: where(x[i[0], segment_of(cuts, i[1])] == values[i[1]], 1.0, 0.0))


@operator
def batch_bucket_one_hot(x: Tensor, lengths: Indices, boundaries: Tensor) -> Tensor:
    """Each column of x as one of the buckets between its own sorted boundaries, which the lengths cut out.

    It makes continuous features categorical. A value on a boundary takes the lower bucket, and on a repeated
    boundary the middle one. NaN takes the middle bucket of all.

    Args:
        x: the features, as [rows, columns].
        lengths: the number of each column's boundaries.
        boundaries: the sorted boundaries of all columns, end to end.

    Returns:
        out: for each row, the encodings of its columns, side by side. A column has one more bucket than boundaries.

    Example:
        batch_bucket_one_hot(x=[[0, 15], [2, 10], [3, 25]], lengths=[1, 2], boundaries=[2, 10, 20])
    """
    rows, cuts = _columns(x, lengths, boundaries, "boundaries")
    require(lengths >= 1, "each column has a boundary")

    def boundary(c: Int, t: Int) -> Real:
        return boundaries[offset(cuts, c) + t]

    require(boundaries <= boundaries, "no boundary is NaN")
    require(
        for_all(cuts.len, lambda c: for_all(cuts[c] - 1, lambda t: boundary(c, t) <= boundary(c, t + 1))),
        "each column's boundaries are sorted",
    )

    def bucket(i: Index) -> Int:
        n = cuts[i[1]]
        return (count(n, lambda t: boundary(i[1], t) < x[i]) + n - count(n, lambda t: x[i] < boundary(i[1], t))) // 2

    buckets, slots = tensor(x.shape, bucket), cuts + 1
    return tensor(
        [rows, offset(slots, slots.len)],
        lambda i: where(buckets[i[0], c := segment_of(slots, i[1])] == i[1] - offset(slots, c), 1.0, 0.0),
    )


def _sequences(indices: Indices, lengths: Indices) -> Index:
    return segments_of(lengths, indices.dims(1)[0], "the lengths add up to the number of indices")


@operator
def segment_one_hot(lengths: Indices, indices: Indices, depth: Int) -> Tensor:
    """For each segment of the indices, a float32 row with a 1 at every index that the segment holds.

    It encodes sets, such as the words of a document or the tags of an image.

    Args:
        lengths: the number of indices in each segment.
        indices: the classes of all segments, end to end.
        depth: the number of classes.

    Returns:
        out: a row for each segment.

    Example:
        segment_one_hot(lengths=[2, 0, 3], indices=[0, 2, 1, 3, 1], depth=4)
    """
    cuts = _sequences(indices, lengths)
    _require_classes(indices, depth)
    return tensor(
        [cuts.len, depth],
        lambda i: cast(
            exists(indices.shape[0], lambda q: (segment_of(cuts, q) == i[0]) & (indices[q] == i[1])), "float32"
        ),
    )


@operator
def sequence_one_hot(indices: Indices, lengths: Indices, depth: Int) -> Tensor:
    """The one-hot rows of sequences that lie end to end, stacked in the same order.

    It encodes a batch of sequences of different lengths with no padding.

    Args:
        indices: the classes of all sequences, end to end.
        lengths: the length of each sequence.
        depth: the number of classes.

    Returns:
        out: a one-hot row for each index.

    Example:
        sequence_one_hot(indices=[0, 2, 1, 2], lengths=[1, 3], depth=3)
    """
    _sequences(indices, lengths)
    return one_hot(indices, depth)


@operator
def padded_segment_one_hot(indices: Indices, segment_ids: Indices, depth: Int) -> Tensor:
    """For each segment, the float32 one-hot rows of its indices, padded with zeros to the longest segment.

    It turns sequences that lie end to end into a padded batch.

    Args:
        indices: the classes of all segments, end to end.
        segment_ids: for each index, the number of its segment.
        depth: the number of classes.

    Returns:
        out: the one-hot rows, as [segments, longest segment, depth].

    Example:
        padded_segment_one_hot(indices=[2, 0, 1, 2], segment_ids=[0, 1, 1, 1], depth=3)
    """
    (n,), ids = indices.dims(1), entries_of(segment_ids)
    require(segment_ids.shape[0] == n, "one segment id for each index")
    require(segment_ids >= 0, "no segment id is negative")
    require(for_all(n - 1, lambda k: segment_ids[k] <= segment_ids[k + 1]), "the segment ids are sorted")
    _require_classes(indices, depth)
    segments = where(n >= 1, ids[n - 1] + 1, 0)
    longest = where(n >= 1, max_over(n, lambda k: occurrences(ids, ids[k], n)), 0)
    return tensor(
        [segments, longest, depth],
        lambda i: cast((i[1] < occurrences(ids, i[0], n)) & (indices[nth(ids, i[0], i[1])] == i[2]), "float32"),
    )
