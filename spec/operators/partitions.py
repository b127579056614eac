"""Sending rows to shards, and fetching them back."""

from opsem.spec import (
    Index,
    Indices,
    Int,
    Tensor,
    Tensors,
    entries_of,
    for_all,
    gradient,
    nth,
    occurrences,
    offset,
    operator,
    require,
    sequence,
    setd,
    tensor,
)
from opsem.spec.theory.segments import segments_of


def _dealt(keys: Indices, ids: Index, values: Tensor, shards: Int) -> Tensors:
    require(shards >= 1, "there is a shard")
    require(values.rank >= 1, "the values have rows")
    require(values.shape[0] == keys.shape[0], "one row of values for each key")
    return sequence(
        shards,
        lambda s: tensor(
            setd(values.shape, 0, occurrences(ids, s, ids.len)), lambda i: values[setd(i, 0, nth(ids, s, i[0]))]
        ),
    )


def _collected(ids: Index, parts: Tensors, like: Tensor) -> Tensor:
    return tensor(
        setd(like.shape, 0, ids.len), lambda i: parts[ids[i[0]]][setd(i, 0, occurrences(ids, ids[i[0]], i[0]))]
    )


@operator
def partition_by(shard_ids: Indices, values: Tensor, shards: Int) -> Tensors:
    """For each shard, the rows of values that have its id, in their order.

    Any rule can supply the ids: a hash, a range of keys, or the router of a mixture of experts.

    Args:
        shard_ids: the shard of each row.
        values: the rows to send.
        shards: the number of shards.

    Returns:
        parts: for each shard, its rows.

    Example:
        partition_by(shard_ids=[1, 0, 2, 1, 0], values=[[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]], shards=3)
    """
    parts = _dealt(shard_ids, entries_of(shard_ids), values, shards)
    require((0 <= shard_ids) & (shard_ids < shards), "each id is a shard")
    return parts


@gradient(partition_by)
def partition_by_grad(dy: Tensors, shard_ids: Indices, values: Tensor, shards: Int) -> Tensor:
    """The rows of dy, each back where its row came from."""
    return _collected(entries_of(shard_ids), dy, values)


@operator
def partition(keys: Indices, values: Tensor, shards: Int) -> Tensors:
    """For each shard, the rows of values whose key leaves that remainder, in their order. Keys may be negative.

    It sends sparse lookups and updates to the servers that each hold a shard of a table.

    Args:
        keys: a key for each row. Its shard is key mod shards, which is never negative.
        values: a row for each key.
        shards: the number of shards.

    Returns:
        parts: for each shard, its rows.

    Example:
        partition(keys=[4, 3, -1, 7, 0], values=[[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]], shards=3)
    """
    return _dealt(keys, entries_of(keys) % shards, values, shards)


@gradient(partition)
def partition_grad(dy: Tensors, keys: Indices, values: Tensor, shards: Int) -> Tensor:
    """The rows of dy, each back where its row came from."""
    return _collected(entries_of(keys) % shards, dy, values)


@operator
def lengths_partition(lengths: Indices, keys: Indices, values: Tensor, shards: Int) -> tuple[Tensors, Tensors]:
    """For each shard, how many keys of each segment go to it; and the partition itself.

    It shards a batch in which each example has its own number of keys, so that each shard can pool its own.

    Args:
        lengths: the number of keys in each segment. A segment is one example of the batch.
        keys: the keys of all segments, end to end. The shard of a key is key mod shards, which is never negative.
        values: a row for each key.
        shards: the number of shards.

    Returns:
        counts: for each shard, how many keys of each segment go to it.
        parts: for each shard, the rows of values whose keys go to it, in their order.

    Example:
        lengths_partition(lengths=[2, 3], keys=[4, 3, -1, 7, 0], values=[10, 20, 30, 40, 50], shards=2)
    """
    ids = entries_of(keys) % shards
    parts = _dealt(keys, ids, values, shards)
    cuts = segments_of(lengths, keys.shape[0], "the lengths add up to the number of keys")

    def before(s: Int, segment: Int) -> Int:
        return occurrences(ids, s, offset(cuts, segment))

    return sequence(shards, lambda s: tensor([cuts.len], lambda i: before(s, i[0] + 1) - before(s, i[0]))), parts


@gradient(lengths_partition)
def lengths_partition_grad(dy: Tensors, lengths: Indices, keys: Indices, values: Tensor, shards: Int) -> Tensor:
    """The rows of dy, each back where its row came from."""
    return _collected(entries_of(keys) % shards, dy, values)


@operator
def gather_by_key(keys: Indices, parts: Tensors) -> Tensor:
    """The rows of the parts, back in the order of the keys: it undoes partition.

    It puts the answers of a table's shards back in the order in which they were asked for.

    Args:
        keys: the keys that were partitioned. The shard of a key is key mod parts.len, which is never negative.
        parts: for each shard, a row for each of its keys.

    Returns:
        out: a row for each key.

    Example:
        gather_by_key(keys=[4, 3, -1, 7, 0], parts=[[[1, 2], [9, 10]], [[3, 4], [5, 6], [7, 8]]])
    """
    ids = entries_of(keys) % parts.len
    require(parts.len >= 1, "there is a part")
    require(parts[0].rank >= 1, "the parts have rows")
    row = setd(parts[0].shape, 0, 0)
    require(for_all(parts.len, lambda s: setd(parts[s].shape, 0, 0) == row), "the rows of all parts have one shape")
    require(
        for_all(parts.len, lambda s: parts[s].shape[0] == occurrences(ids, s, ids.len)),
        "each part has one row for each key of its shard",
    )
    return _collected(ids, parts, parts[0])


@gradient(gather_by_key)
def gather_by_key_grad(dy: Tensor, keys: Indices, parts: Tensors) -> Tensors:
    """The partition of dy."""
    return partition(keys, dy, parts.len)
