"""Triton kernels under test: a row softmax and a copy, each also with a faulty mask.

    python examples/triton_softmax.py [SECONDS]

They run on a GPU where there is one, and otherwise in Triton's interpreter. That takes milliseconds for each program,
so each check gets a budget, which it spends on the most telling cases first.
"""

import os
import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # it is read when a kernel is defined

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import opsem  # noqa: E402
from opsem import ops  # noqa: E402


@triton.jit
def softmax_rows(x, out, width, row_stride, column_stride, BLOCK: tl.constexpr, OUTSIDE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    logits = tl.load(x + row * row_stride + columns * column_stride, mask=inside, other=OUTSIDE).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits, 0))
    tl.store(out + row * width + columns, weights / tl.sum(weights, 0), mask=inside)


def softmax(x, axis, outside=float("-inf")):
    (rows, width), out = x.shape, x.new_empty(x.shape)
    softmax_rows[(rows,)](x, out, width, *x.stride(), triton.next_power_of_2(width), outside)
    return out


def faulty_softmax(x, axis):
    """The lanes past the end of a row are loaded as 0, and so get a weight."""
    return softmax(x, axis, outside=0.0)


@triton.jit
def copy_blocks(x, out, count, BLOCK: tl.constexpr, BY_BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    places = start + tl.arange(0, BLOCK)
    inside = (places - start if BY_BLOCK else places) < count
    tl.store(out + places, tl.load(x + places, mask=inside), mask=inside)


def copy(x, out, by_block=False):
    copy_blocks[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), 128, by_block)


def faulty_copy(x, out):
    """The mask counts from the block's own start. It is right for one block, and past that writes beyond the end."""
    copy(x, out, by_block=True)


ROWS = {"ranks": [2], "fixed": {"axis": -1}, "max_size": 1 << 15}
BUFFERS = {"out": True, "layouts": ["contiguous", "offset"]}


def reports(seconds):
    where = {"library": "torch", "device": DEVICE, "seconds": seconds, "raise_exception": False, "save": None}
    yield opsem.check(ops.softmax, softmax, **ROWS, **where)
    yield opsem.check(ops.softmax, faulty_softmax, **ROWS, **where)
    yield opsem.check(ops.identity, copy, **BUFFERS, **where)
    yield opsem.check(ops.identity, faulty_copy, **BUFFERS, **where)


if __name__ == "__main__":
    for report in reports(float(sys.argv[1]) if sys.argv[1:] else 10):
        print(report, end="\n\n")
