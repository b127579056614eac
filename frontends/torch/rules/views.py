"""Rules for operations that move elements to places that the sizes decide. Reads stay affine wherever they can."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from opsem.differential.generating.solver import formula, leaves
from opsem.frontends.torch.rules.values import (
    Number,
    Point,
    Result,
    Value,
    every,
    product,
    rule,
    same,
    same_shape,
    tidy,
    where,
    with_axis,
)
from opsem.spec.expr import lift
from opsem.spec.operators import catalogue

_DIVISIBLE = math.lcm(*range(1, 65)) << 16


def _generic(size: Number) -> int:
    """Its value at unrelated sizes that every usual divisor divides. Products that agree there are equal."""
    term = lift(size)
    return int(formula(term)({leaf: (leaf.digest % 1_000_003 + 2) * _DIVISIBLE for leaf in leaves(term)}))


def _groups(old: Point, new: Point) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements."""
    ours, theirs = ([*accumulate(map(_generic, shape), lambda a, b: a * b)] for shape in (old, new))
    cuts = {count: (ours.index(count) + 1, theirs.index(count) + 1) for count in ours if count in theirs}
    ends = [*[cut for count, cut in cuts.items() if count not in (0, ours[-1], theirs[-1])], (len(old), len(new))]
    for (a, b), (next_a, next_b) in zip([(0, 0), *ends], ends, strict=False):
        yield slice(a, next_a), slice(b, next_b)


def reshaped(x: Value, shape: Point) -> Value:
    source = x.reshapes or x
    if same_shape(shape, source.shape):
        return source
    old, new = ([k for k, size in enumerate(each) if not same(size, 1)] for each in (source.shape, shape))
    groups = [(old[a], new[b]) for a, b in _groups([source.shape[k] for k in old], [shape[k] for k in new])]

    def element(i: Point) -> Number:
        j: Point = [0] * source.rank
        for axes, given in groups:
            position = sum(i[k] * product([shape[m] for m in given if m > k]) for k in given)
            for k in axes:
                j[k] = position // product([source.shape[m] for m in axes if m > k])
                j[k] = j[k] if k == axes[0] else j[k] % source.shape[k]
        return source[j]

    return Value(shape, element, reshapes=source)


@rule("view.default reshape _unsafe_view squeeze unsqueeze")
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return reshaped(x, out.shape)


@rule("expand")
def _expand(out: Result, x: Value, size: Any, implicit: bool) -> Value:
    return x if same_shape(x.shape, out.shape) else out.of(x.__getitem__)


def permuted(x: Value, dims: Sequence[int]) -> Value:
    order = [*map(x.axis, dims)]
    return Value([x.shape[k] for k in order], lambda i: x[[i[order.index(k)] for k in range(x.rank)]])


def transposed(x: Value) -> Value:
    return permuted(x, [*range(x.rank - 2), -1, -2])


@rule("permute")
def _permute(out: Result, x: Value, dims: list[int]) -> Value:
    return permuted(x, dims)


def _from_front(out: Result, position: Number, size: Number) -> Number:
    """A symbolic position has the sign that it was traced with. Export notes that among its assumptions."""
    return position + size if formula(lift(position))(out.example) < 0 else position


def _start(out: Result, start: Number, size: Number, length: Number) -> Number:
    return 0 if start is None or same(length, size) else _from_front(out, start, size)


@rule("slice.Tensor")
def _slice(out: Result, x: Value, dim: int, start: Number, end: Number, step: Number) -> Value:
    a = x.axis(dim)
    first = _start(out, start, x.shape[a], out.shape[a])
    return out.of(lambda i: x[with_axis(i, a, first + i[a] * step)])


@rule("select.int")
def _select(out: Result, x: Value, dim: int, index: Number) -> Value:
    a = x.axis(dim)
    return out.of(lambda i: x[[*i[:a], _from_front(out, index, x.shape[a]), *i[a:]]])


@rule("slice_scatter")
def _slice_scatter(out: Result, x: Value, part: Value, dim: int, start: Number, end: Number, step: Number) -> Value:
    a = x.axis(dim)
    first = _start(out, start, x.shape[a], part.shape[a])

    def element(i: Point) -> Number:
        k = (i[a] - first) // step
        inside = every([tidy(claim) for claim in (first <= i[a], k < part.shape[a], (i[a] - first) % step == 0)])
        return where(inside, part.to(out.sort)[with_axis(i, a, k)], x[i])

    return part if same(part.shape[a], x.shape[a]) else out.of(element)


@rule("split_with_sizes")
def _split(out: Result, x: Value, sizes: Any, dim: int) -> list[Value]:
    a = x.axis(dim)
    starts = accumulate([shape[a] for shape in out.shapes], initial=0)
    return [
        _slice(replace(out, shape=shape), x, a, start, None, 1)
        for shape, start in zip(out.shapes, starts, strict=False)
    ]


@rule("cat")
def _cat(out: Result, parts: list[Value], dim: int) -> Value:
    a = dim % len(out.shape)
    parts = [part.to(out.sort) for part in parts if part.rank == len(out.shape)]

    def element(i: Point, rest: list[Value]) -> Number:
        first, n = rest[0], rest[0].shape[a]
        is_first = tidy(i[a] < n) if rest[1:] else True
        return first[i] if is_first is True else where(is_first, first[i], element(with_axis(i, a, i[a] - n), rest[1:]))

    return out.of(lambda i: element(i, parts))


@rule("flip")
def _flip(out: Result, x: Value, dims: list[int]) -> Value:
    for dim in dims if x.rank else ():
        x = x.called(catalogue()["flip"], x.axis(dim))
    return x


@rule("repeat")
def _repeat(out: Result, x: Value, counts: list[Number]) -> Value:
    return reshaped(x, [1] * (len(counts) - x.rank) + x.shape).called(catalogue()["tile"], counts, shape=out.shape)


@rule("diagonal")
def _diagonal(out: Result, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    def element(i: Point) -> Number:
        own, rest = {x.axis(dim1): i[-1] + max(-offset, 0), x.axis(dim2): i[-1] + max(offset, 0)}, iter(i)
        return x[[own[k] if k in own else next(rest) for k in range(x.rank)]]

    return out.of(element)


@rule("unfold")
def _unfold(out: Result, x: Value, dim: int, size: int, step: int) -> Value:
    a = x.axis(dim)
    return out.of(lambda i: x[with_axis(i[:-1], a, i[a] * step + i[-1])])


def padded(x: Value, before: Point, shape: Point, fill: Number) -> Value:
    """`before` is for the last axes, and may be negative."""
    starts = [0] * (x.rank - len(before)) + before
    moved = [k for k in range(x.rank) if not (same(starts[k], 0) and same(shape[k], x.shape[k]))]

    def element(i: Point) -> Number:
        j = [k - start for k, start in zip(i, starts, strict=True)]
        return where(every([tidy(claim) for k in moved for claim in (0 <= j[k], j[k] < x.shape[k])]), x[j], fill)

    return Value(shape, element) if moved else x


@rule("constant_pad_nd")
def _pad(out: Result, x: Value, counts: list[Number], fill: Number) -> Value:
    return padded(x, counts[::2][::-1], out.shape, Value([], lambda _: fill).to(out.sort)[[]])


@rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(out: Result, x: Value, size: Any, factors: list[float] | None) -> Value:
    """In whole numbers, where PyTorch's own decomposition would leave each index to a float's rounding."""
    sizes = zip(out.shape[2:], x.shape[2:], strict=True)
    ratios = [factor.as_integer_ratio() for factor in factors] if factors else [*sizes]
    return out.of(lambda i: x[[*i[:2], *[k * old // new for k, (new, old) in zip(i[2:], ratios, strict=True)]]])
