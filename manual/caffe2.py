"""Where Caffe2 behaves otherwise, and why ours is right. It was observed on a CPU, in the Caffe2 of PyTorch 1.8.1."""

from collections.abc import Iterator

from opsem.manual.blocks import Block, Heading, Link, Table, Text, listed

_NAMES = {
    "Tile": (["tile"], ["tile"]),
    "CopyRowsToTensor": (["copy_rows_to_tensor"], ["gather_rows"]),
    "Partition": (["partition"], ["split", "split_equal", "split_every"]),
    "LengthsPartition": (["lengths_partition"], ["split", "split_padded"]),
    "GatherByKey": (["gather_by_key"], []),
    "OneHot": (["one_hot"], ["one_hot"]),
    "BatchOneHot": (["batch_one_hot"], ["one_hot"]),
    "BatchBucketOneHot": (["batch_bucket_one_hot"], ["sequence_one_hot"]),
    "SegmentOneHot": (["segment_one_hot"], ["padded_segment_one_hot"]),
    "Copy": (["identity"], ["identity"]),
}
"""For each of Caffe2's names, the operators for what it does, and for what prose accounts of it describe."""

_DIFFERENCES = {
    "tile": [
        (
            "Tile repeats along one axis.",
            "There is a count for each axis. With 1 on all the others, the result is Caffe2's.",
        ),
        (
            "If tiles is an int64 input and the axis is an attribute, Tile uses axis 0. TileGradient obeys the "
            "attribute.",
            "The axis is always obeyed. Caffe2's pair is not adjoint: its gradient does not even have x's shape.",
        ),
        (
            "Tile takes 0 copies, and TileGradient then kills the process with a division by zero.",
            "The gradient is zeros, since a sum over no copies is 0.",
        ),
        (
            "A negative count fails in the allocator. On an empty input it passes, or crashes.",
            "It is refused: no shape has a negative size.",
        ),
    ],
    "identity": [
        ("Copy refuses to run in place.", "A result is a value, so it does not matter where it is put."),
    ],
    "copy_rows_to_tensor": [
        (
            "The gradient passes dY on without looking at the rows, and copies only as many elements as dY has rows. "
            "The new row gets no gradient.",
            "An overwritten row cannot affect the result, so its gradient is 0, and its part of dy goes to row. With "
            "x = [[1], [2]], rows = [1], row = [0] and dy all ones, ⟨out, dy⟩ is 1. Caffe2's ⟨x, dx⟩ is 3.",
        ),
        (
            "A row number outside x raises nothing, and writes outside the tensor or crashes.",
            "It is refused, since there is no such row.",
        ),
        ("It must run in place.", "x is left as it was, so the earlier value can still be used."),
    ],
    "partition": [
        (
            "Keys have any rank, and are flattened.",
            "Keys are a vector. Reshaping keys and values first gives Caffe2's result, as opsem.workspace does.",
        ),
        (
            "Data with more rows than there are keys passes, and the rows that come first in memory are used.",
            "It is refused: a row with no key has no shard, and would be lost unnoticed.",
        ),
        ("It has no gradient.", "The gradient is gather_by_key, which is proved to be the adjoint."),
    ],
    "lengths_partition": [
        (
            "With one shard it copies its inputs, and checks neither the lengths nor the data.",
            "The requirements are the same for every number of shards, so a fault does not wait for a second one.",
        ),
        (
            "A negative length passes if the total fits: lengths [-1, 3] count 3 keys out of 2.",
            "It is refused, since the counts would not add up to the keys.",
        ),
        ("Lengths of a higher rank are flattened.", "They must be a vector, so a wrong argument is noticed."),
        ("It has no gradient.", "The values have that of partition."),
    ],
    "gather_by_key": [
        (
            "Only the total number of rows is checked, so it can read past the end of a part that is too short.",
            "Each part must have one row for each key of its shard. That is what keeps every read in bounds.",
        ),
        (
            "A later part may have more axes than the first.",
            "All rows have one shape, since they become the rows of one tensor.",
        ),
    ],
    "one_hot": [
        ("Indices are a vector.", "They have any rank. On a vector the result is Caffe2's."),
        (
            "An index that is negative, or not below the depth, sets a cell of a neighbouring row or crashes.",
            "It is refused: there is no cell for it.",
        ),
        (
            "With no indices, or a depth of 0, the result has no dtype and cannot be fetched.",
            "It is an empty float32 tensor, so an empty batch is no special case.",
        ),
    ],
    "batch_one_hot": [
        (
            "x is int32 or int64, and of any rank from 1, which is read as a matrix.",
            "x is a matrix, and may hold floats too. Reshaping it first gives Caffe2's result.",
        ),
    ],
    "batch_bucket_one_hot": [
        (
            "Boundaries that are out of order, or NaN, pass and give a result with no meaning.",
            "They are refused: such boundaries cut the line into no buckets.",
        ),
    ],
    "segment_one_hot": [
        (
            "Indices beyond the total of the lengths are ignored, and too few crash the process.",
            "The lengths must add up to the number of indices, so none is dropped and none is read out of bounds.",
        ),
        ("A negative length acts as 0.", "It is refused, since it can only come from a fault."),
        (
            "An index that is negative, or not below the depth, sets a cell of a neighbouring row or crashes.",
            "It is refused: there is no cell for it.",
        ),
        ("A depth of 0 is refused.", "With no indices it gives an empty result, as the formula says."),
    ],
}


def _links(operators: list[str]) -> Text:
    return listed(Link(name, name) for name in operators)


def names() -> list[Block]:
    rows = [(name, _links(does), _links(described)) for name, (does, described) in _NAMES.items()]
    return [
        Heading("Caffe2's names", 2),
        "Prose accounts of these operators often describe something other than what Caffe2 does. Both are operators "
        "here, and opsem.workspace gives Caffe2's name to Caffe2's behaviour.",
        Table(["Name", "What Caffe2 does", "What the prose describes"], rows),
    ]


def differences(operator: str) -> Iterator[Block]:
    own = [name for name, (does, _) in _NAMES.items() if operator in does]
    mistaken = [name for name, (does, described) in _NAMES.items() if operator in described and operator not in does]
    if own or mistaken:
        yield Heading("Caffe2", 2)
    if own:
        yield f"This is Caffe2's {own[0]}. The two differ as follows."
        yield Table(["Caffe2", "Here, and why"], _DIFFERENCES[operator])
    if mistaken:
        yield "Some accounts give this operator one of Caffe2's names, but Caffe2 does something else under that name."
        yield Table(["Name", "What Caffe2 does"], [(name, _links(_NAMES[name][0])) for name in mistaken])
