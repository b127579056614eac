"""A convolution with many groups in float64, for which PyTorch on the CPU takes one group at a time."""

import itertools
from typing import Any

import torch

_MANY_GROUPS = 8
"""From so many groups for each place of the filter, a turn for each place is quicker."""


def is_grouped(function: Any, args: Any) -> bool:
    """Arguments that do not fit are left to PyTorch, for its error."""
    if function is not torch.ops.aten.convolution.default:
        return False
    x, weight, bias, stride, padding, dilation, is_transposed, _, groups = args
    if is_transposed or x.ndim != weight.ndim or not (x.numel() and weight.numel() and x.is_floating_point()):
        return False
    if not (x.is_contiguous() and weight.is_contiguous()):  # the result's layout then follows theirs
        return False
    if groups < _MANY_GROUPS * weight.shape[2:].numel() or x.shape[1] != groups * weight.shape[1]:
        return False
    if weight.shape[0] % groups or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    if {len(stride), len(padding), len(dilation)} != {x.ndim - 2} or min(*stride, *dilation) < 1 or min(padding) < 0:
        return False
    each = zip(x.shape[2:], weight.shape[2:], padding, dilation, strict=True)
    return all(size + 2 * pad > (length - 1) * gap for size, length, pad, gap in each)


def convolved(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *others: Any) -> Any:
    """A sum over the places of the filter, of a product with all the groups at once."""
    groups, lengths = others[-1], weight.shape[2:]
    windows: Any = torch.nn.functional.pad(x, [pad for pad in padding[::-1] for _ in range(2)])
    for axis, (length, step, gap) in enumerate(zip(lengths, stride, dilation, strict=True), 2):
        windows = windows.unfold(axis, (length - 1) * gap + 1, step)[..., ::gap]
    windows, filters = windows.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    ones = (1,) * len(lengths)
    out = x.new_zeros(len(x), *filters.shape[:2], *windows.shape[3 : 3 + len(lengths)])
    for place in itertools.product(*map(range, lengths)):
        data, factors = windows[(..., *place)], filters[(..., *place)]
        if weight.shape[1] == 1:
            out.addcmul_(data, factors.reshape(groups, -1, *ones))
        else:
            out += torch.einsum("ngc...,goc->ngo...", data, factors)
    out = out.flatten(1, 2)
    return out if bias is None else out.add_(bias.reshape(-1, *ones))
