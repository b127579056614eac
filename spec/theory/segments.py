"""Two ways to group the positions of a vector: into consecutive segments, and by key."""

from opsem.spec.definitions import abstraction, definition
from opsem.spec.parameters import Index, Indices, Int, Nat, Tensor, Tensors
from opsem.spec.primitives import count, for_all, require, sequence, sum_over, tensor
from opsem.spec.theory.shapes import setd


def entries_of(vector: Indices) -> Index:
    """Require rank 1, and give the elements as a sequence."""
    (n,) = vector.dims(1)
    return sequence(n, lambda k: vector[k])


@abstraction
def offset(lengths: Index, s: Nat) -> Int:
    """Where segment s starts: the sum of the lengths before it.

    Example:
        offset(lengths=[2, 0, 3], s=2)
    """
    require(s <= lengths.len, "the segment is at most one past the last")
    return sum_over(s, lambda t: lengths[t])


@abstraction
def segment_of(lengths: Index, q: Int) -> Int:
    """The segment that holds position q: the number of segments that end by then.

    Example:
        segment_of(lengths=[2, 0, 3], q=2)
    """
    return count(lengths.len, lambda s: offset(lengths, s + 1) <= q)


def segments_of(lengths: Indices, total: Int, label: str) -> Index:
    """Require a vector of lengths that cut `total` positions into segments, and give it as a sequence."""
    cuts = entries_of(lengths)
    require(lengths >= 0, "no length is negative")
    require(offset(cuts, cuts.len) == total, label)
    return cuts


def cumulative_lengths(vector: Indices, total: Int, label: str) -> Index:
    """Require a vector of where each segment starts and where the last ends, and give it as a sequence."""
    starts = entries_of(vector)
    rises = for_all(starts.len - 1, lambda s: vector[s] <= vector[s + 1]) & (0 <= vector) & (vector <= total)
    require((starts.len >= 1) & (vector[0] == 0) & (vector[starts.len - 1] == total) & rises, label)
    return starts


@abstraction
def sequence_at(starts: Index, q: Int) -> Int:
    """The segment that holds position q, given where each starts and where the last ends."""
    return count(starts.len, lambda s: starts[s] <= q) - 1


@abstraction
def occurrences(keys: Index, key: Int, m: Nat) -> Int:
    """How many of the first m keys are this one."""
    require(m <= keys.len, "there are that many keys")
    return count(m, lambda j: keys[j] == key)


@abstraction
def nth(keys: Index, key: Int, p: Int) -> Int:
    """The stable order: the position of the occurrence of this key that has p others before it.

    Example:
        nth(keys=[0, 1, 1, 0, 1], key=1, p=2)
    """
    return count(keys.len, lambda k: occurrences(keys, key, k + 1) <= p)


@definition
def end_to_end(pieces: Tensors, a: Nat) -> Tensor:
    """The concatenation of a list of tensors along axis a."""
    require(pieces.len >= 1, "there is a piece")
    first = pieces[0].shape
    require(a < first.len, "the pieces have the axis")
    require(for_all(pieces.len, lambda s: setd(pieces[s].shape, a, 0) == setd(first, a, 0)), "the other axes agree")
    sizes = sequence(pieces.len, lambda s: pieces[s].shape[a])
    return tensor(
        setd(first, a, offset(sizes, sizes.len)),
        lambda i: pieces[s := segment_of(sizes, i[a])][setd(i, a, i[a] - offset(sizes, s))],
    )
