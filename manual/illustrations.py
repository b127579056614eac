"""The pictures that introduce broadcasting, strides and index maps. The theory's own definitions work them out."""

from collections.abc import Collection, Iterator

import numpy as np

from opsem.manual import pictures, worked
from opsem.manual.blocks import Block, Heading, Link, Picture, Sentence, code
from opsem.spec import Definition, Index, Int, Operator, Shape, Tensor, broadcasting, flatten, operator, tensor
from opsem.spec.theory.broadcasting import bc_index
from opsem.spec.theory.index_maps import imap
from opsem.spec.theory.shapes import inner


@operator
def _broadcast_sum(a: Tensor, b: Tensor) -> Tensor:
    return broadcasting(lambda x, y: x + y, a, b)


@operator
def _row_major(buffer: Tensor, shape: Shape) -> Tensor:
    return tensor(shape, lambda i: buffer[flatten(shape, i)])


@operator
def _mapped(buffer: Tensor, base: Int, sizes: Shape, strides: Index) -> Tensor:
    return tensor(sizes, lambda i: buffer[imap(base, sizes, strides, flatten(sizes, i))])


def _drawn(caption: str, shown: Operator, **arguments: object) -> Iterator[Block]:
    example = worked.run(shown, arguments)
    assert example
    yield Picture("", caption, pictures.cells(example))
    yield code(f"{label} = {worked.written(value)}" for label, value in {**arguments, **example.results}.items())


def of(definitions: Collection[Definition]) -> Iterator[Block]:
    """Those that belong on a page of these definitions."""
    buffer = np.arange(12.0)  # each cell holds its own position
    if bc_index in definitions:
        yield Heading("A column and a row", 2)
        yield Sentence(
            [
                "The shapes (3, 1) and (4,) broadcast to (3, 4). At the index (2, 3) of the result, ",
                Link("bc_index", bc_index),
                " reads the column at (2, 0), since an axis of size 1 repeats, and the row at (3,), since it lacks "
                "the first axis.",
            ]
        )
        yield from _drawn(
            "This is their sum.", _broadcast_sum, a=np.array([[10.0], [20.0], [30.0]]), b=np.arange(1.0, 5)
        )
    if inner in definitions:
        yield Heading("Strides", 2)
        yield Sentence(
            [
                "A step along axis k of a row-major tensor moves ",
                Link("inner", inner),
                "(s, k) cells in its buffer. The shape (2, 2, 3) has the strides (6, 3, 1), so ",
                Link("flatten", flatten),
                " puts the index (1, 1, 2) at 1·6 + 1·3 + 2·1 = 11.",
            ]
        )
        yield from _drawn("Each cell holds its position in the buffer.", _row_major, buffer=buffer, shape=(2, 2, 3))
    if imap in definitions:
        yield Heading("Three maps of one buffer", 2)
        yield Sentence(
            [
                "Take the buffer of a 3 × 4 matrix. With the base 5 and the strides (4, 1), ",
                Link("imap", imap),
                " finds the index (1, 2) of a window at 5 + 1·4 + 2·1 = 11. Each cell holds its position.",
            ]
        )
        yield from _drawn("This is that window.", _mapped, buffer=buffer, base=5, sizes=(2, 3), strides=(4, 1))
        yield from _drawn(
            "A transpose swaps the strides.", _mapped, buffer=buffer, base=0, sizes=(4, 3), strides=(1, 4)
        )
        yield from _drawn("A stride of 0 broadcasts.", _mapped, buffer=buffer, base=4, sizes=(2, 4), strides=(0, 1))
