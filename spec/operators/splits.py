"""Cutting a tensor into consecutive pieces."""

from opsem.spec import (
    Index,
    Indices,
    Int,
    Tensor,
    Tensors,
    axis_of,
    for_all,
    gradient,
    max_over,
    minimum,
    offset,
    operator,
    require,
    segment_of,
    sequence,
    setd,
    tensor,
    where,
)
from opsem.spec.theory.segments import entries_of, segments_of


def _piece(x: Tensor, a: Int, start: Int, size: Int) -> Tensor:
    return tensor(setd(x.shape, a, size), lambda i: x[setd(i, a, start + i[a])])


def _rejoined(pieces: Tensors, x: Tensor, a: Int, length: Int) -> Tensor:
    return tensor(x.shape, lambda j: pieces[j[a] // length][setd(j, a, j[a] % length)])


@operator
def split(x: Tensor, lengths: Indices, axis: Int) -> Tensors:
    """x cut along one axis into pieces of the given lengths.

    It undoes a concatenation, as when one projection gives queries, keys and values.

    Args:
        x: the tensor to cut.
        lengths: the size of each piece along the axis.
        axis: the axis to cut. A negative one counts from the last.

    Returns:
        pieces: the pieces, in order.

    Example:
        split(x=[[1, 2, 3, 4], [5, 6, 7, 8]], lengths=[1, 3], axis=1)
    """
    a = axis_of(x, axis)
    cuts = segments_of(lengths, x.shape[a], "the lengths add up to the size of the axis")
    return sequence(cuts.len, lambda s: _piece(x, a, offset(cuts, s), cuts[s]))


@gradient(split)
def split_grad(dy: Tensors, x: Tensor, lengths: Indices, axis: Int) -> Tensor:
    """The pieces of dy, end to end."""
    a, cuts = axis_of(x, axis), entries_of(lengths)
    return tensor(x.shape, lambda j: dy[s := segment_of(cuts, j[a])][setd(j, a, j[a] - offset(cuts, s))])


@operator
def split_equal(x: Tensor, parts: Int, axis: Int) -> Tensors:
    """x cut along one axis into that many equal pieces.

    It shares a batch or a weight out among devices.

    Args:
        x: the tensor to cut.
        parts: the number of pieces.
        axis: the axis to cut. A negative one counts from the last.

    Returns:
        pieces: the pieces, in order.

    Example:
        split_equal(x=[[1, 2, 3, 4], [5, 6, 7, 8]], parts=2, axis=1)
    """
    a = axis_of(x, axis)
    require(parts >= 1, "there is a part")
    require(x.shape[a] % parts == 0, "the number of parts divides the size of the axis")
    length = x.shape[a] // parts
    return sequence(parts, lambda s: _piece(x, a, s * length, length))


@gradient(split_equal)
def split_equal_grad(dy: Tensors, x: Tensor, parts: Int, axis: Int) -> Tensor:
    """The pieces of dy, end to end."""
    a = axis_of(x, axis)
    return _rejoined(dy, x, a, x.shape[a] // parts)


@operator
def split_every(x: Tensor, length: Int, axis: Int) -> Tensors:
    """x cut along one axis into pieces of one length. The last may be shorter, and an empty axis gives none.

    It makes minibatches, or blocks that fit a cache.

    Args:
        x: the tensor to cut.
        length: the size of a piece along the axis.
        axis: the axis to cut. A negative one counts from the last.

    Returns:
        pieces: the pieces, in order.

    Example:
        split_every(x=[[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]], length=2, axis=1)
    """
    a = axis_of(x, axis)
    require(length >= 1, "the length is positive")
    n = x.shape[a]
    return sequence((n + length - 1) // length, lambda s: _piece(x, a, s * length, minimum(length, n - s * length)))


@gradient(split_every)
def split_every_grad(dy: Tensors, x: Tensor, length: Int, axis: Int) -> Tensor:
    """The pieces of dy, end to end."""
    return _rejoined(dy, x, axis_of(x, axis), length)


@operator
def split_padded(x: Tensor, lengths: Indices) -> Tensor:
    """Each row of x cut by its own row of lengths. The pieces are padded with zeros to the longest of all.

    It turns packed sequences into a padded batch.

    Args:
        x: the packed rows, as [rows, width].
        lengths: the length of each piece of each row, as [rows, pieces].

    Returns:
        out: the pieces, as [rows, pieces, longest piece].

    Example:
        split_padded(x=[[1, 2, 3, 4], [5, 6, 7, 8]], lengths=[[1, 3], [2, 1]])
    """
    (rows, n), (listed, pieces) = x.dims(2), lengths.dims(2)
    require(listed == rows, "one row of lengths for each row of x")
    require(lengths >= 0, "no length is negative")

    def cuts(r: Int) -> Index:
        return sequence(pieces, lambda s: lengths[r, s])

    require(for_all(rows, lambda r: offset(cuts(r), pieces) <= n), "each row's lengths fit in the row")
    longest = where(lengths.shape >= 1, max_over([rows, pieces], lambda i: lengths[i]), 0)
    return tensor(
        [rows, pieces, longest],
        lambda i: where(i[2] < lengths[i[0], i[1]], x[i[0], offset(cuts(i[0]), i[1]) + i[2]], 0),
    )


split_padded_grad = split_padded.gradient
