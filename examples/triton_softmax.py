"""A Triton softmax goes from a failing check to a proof. It needs no GPU.

python examples/triton_softmax.py
"""

import torch
import triton
import triton.language as tl

import opsem


@triton.jit
def softmax_rows(x, out, width, row_stride, stride, BLOCK: tl.constexpr, OUTSIDE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    inside = columns < width
    logits = tl.load(x + row * row_stride + columns * stride, mask=inside, other=OUTSIDE).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits, 0))
    tl.store(out + row * width + columns, weights / tl.sum(weights, 0), mask=inside)


def softmax(x, outside=float("-inf")):
    (rows, width), out = x.shape, x.new_empty(x.shape)
    softmax_rows[(rows,)](x, out, width, *x.stride(), triton.next_power_of_2(max(width, 1)), outside)
    return out


def faulty_softmax(x):
    """The lanes past the end of a row are loaded as 0, and so get a weight. A width of 128 has none."""
    return softmax(x, outside=0.0)


def reference(x):
    return x.softmax(-1)


def get_inputs():
    return [torch.randn(8, 128, device="cuda" if torch.cuda.is_available() else "cpu")]


if __name__ == "__main__":
    report = opsem.check(
        reference, faulty_softmax, example=get_inputs(), max_failures=1, save=None, raise_exception=False
    )
    assert not report.ok
    print(report, end="\n\n")
    print(opsem.verify(reference, softmax, example=get_inputs()))
