"""Rules for products of matrices, attention, convolutions and pools."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import add, mul
from typing import Any

from opsem.frontends.torch.rules.reductions import Fold, folded, over
from opsem.frontends.torch.rules.values import (
    RULES,
    Number,
    Point,
    Result,
    Unsupported,
    Value,
    broadcast,
    every,
    pointwise,
    product,
    rule,
    same,
    same_shape,
    tidy,
    where,
    with_axis,
)
from opsem.frontends.torch.rules.views import padded, reshaped, transposed
from opsem.spec import exists, max_over, maximum, minimum, require, sqrt, sum_over
from opsem.spec.operators import catalogue
from opsem.spec.sorts import BOOL


def _product(a: Value, b: Value) -> Value:
    a, b = reshaped(a, [1, *a.shape]) if a.rank == 1 else a, reshaped(b, [*b.shape, 1]) if b.rank == 1 else b
    return a.called(
        catalogue()["matmul"], b, shape=[*broadcast([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]]
    )


@rule("matmul mm.default bmm.default mv dot")
def _matmul(out: Result, a: Value, b: Value) -> Value:
    return reshaped(_product(a, b), out.shape)


@rule("linear")
def _linear(out: Result, x: Value, weight: Value, bias: Value | None) -> Value:
    result = _matmul(out, x, transposed(weight) if weight.rank > 1 else weight)
    return result if bias is None else pointwise(add, result, bias)


@rule("einsum")
def _einsum(out: Result, equation: str, operands: list[Value], path: Any) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))

    def labels(text: str, rank: int) -> list[Any]:
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    given = [(x, labels(text, x.rank)) for x, text in zip(operands, left.split(","), strict=True)]
    kept = labels(right if arrow else f"...{once}", len(out.shape))
    sizes = {name: size for x, own in given for name, size in zip(own, x.shape, strict=True) if not same(size, 1)}
    summed = [name for name in sizes if name not in kept]

    def term(i: Point, t: Point) -> Number:
        place = dict(zip([*kept, *summed], [*i, *t], strict=True))
        return reduce(mul, [x[[place.get(name, 0) for name in own]] for x, own in given])

    return out.of(lambda i: over(sum_over, [sizes[name] for name in summed], partial(term, i))).stored()


@rule("bilinear")
def _bilinear(out: Result, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    result = _einsum(out, "...i,oij,...j->...o", [a, weight, b], None)
    return result if bias is None else pointwise(add, result, bias)


@rule("scaled_dot_product_attention")
def _attention(
    out: Result, q: Value, k: Value, v: Value, mask: Any, dropout: float, causal: bool, scale: Any, enable_gqa: bool
) -> Value:
    if dropout:
        raise Unsupported("with dropout, which is random")
    if (
        mask is None
        and (enable_gqa or same_shape(q.shape[:-2], k.shape[:-2]))
        and same_shape(k.shape[:-1], v.shape[:-1])
    ):
        op = catalogue()["grouped_attention"] if enable_gqa else catalogue()["attention"]
        return q.called(op, k, v, causal, scale=scale, shape=out.shape)

    def shared(x: Value) -> Value:
        a, heads = x.rank - 3, q.shape[-3]
        return Value(with_axis(x.shape, a, heads), lambda i: x[with_axis(i, a, i[a] // (heads // x.shape[a]))])

    k, v = map(shared, (k, v)) if enable_gqa else (k, v)
    scores = _product(q, transposed(k)).map(lambda a: a * (1 / sqrt(q.shape[-1]) if scale is None else scale))
    mask = Value(scores.shape[-2:], lambda i: i[1] <= i[0]) if causal else mask
    return _product(scores.called(catalogue()["softmax"], -1) if mask is None else _masked_softmax(scores, mask), v)


def _masked_softmax(scores: Value, mask: Value) -> Value:
    """A row whose keys are all masked out, by False or by adding -inf, gets zeros."""
    if mask.sample.sort is BOOL:
        seen, scores = mask, pointwise(lambda sees, a: where(sees, a, -math.inf), mask, scores)
    else:
        seen, scores = mask.map(lambda a: a != -math.inf), pointwise(add, scores, mask)
    return pointwise(
        lambda sees, a: where(sees, a, 0), folded(exists, seen, -1), scores.called(catalogue()["softmax"], -1)
    )


def _each_axis(given: int | Sequence[Number], count: int) -> Point:
    numbers = [given] if isinstance(given, int) else [*given]
    return numbers * count if len(numbers) == 1 else numbers


def _margined(x: Value, padding: Point, overhangs: bool, fill: float) -> Value:
    """x moved up by the padding of its last axes, with a fill wherever it is read outside itself."""
    n = len(padding)
    if not overhangs and same_shape(padding, [0] * n):
        return x
    return padded(x, padding, [*x.shape[:-n], *[math.inf] * n], fill)


@rule("convolution")
def _convolution(
    out: Result,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Point,
    padding: Point,
    dilation: Point,
    is_transposed: bool,
    output_padding: Point,
    groups: Number,
) -> Value:
    n = w.rank - 2
    stride, padding, dilation = (_each_axis(each, n) for each in (stride, padding, dilation))
    taken, made = (1 if same(each.shape[1], groups) else tidy(each.shape[1] // groups) for each in (x, out))
    image = _margined(x, padding, False, 0.0)

    def gathered(i: Point, t: Point) -> Number:
        (batch, group, own, *place), (channel, *offset) = i, t
        j = [place[k] * stride[k] + offset[k] * dilation[k] for k in range(n)]
        return image[[batch, group * taken + channel, *j]] * w[[group * made + own, channel, *offset]]

    def spread(i: Point, t: Point) -> Number:
        (batch, group, own, *place), (channel, *offset) = i, t
        gaps = [place[k] + padding[k] - offset[k] * dilation[k] for k in range(n)]
        j = [gaps[k] // stride[k] for k in range(n)]
        lands = [c for k in range(n) for c in (0 <= gaps[k], gaps[k] % stride[k] == 0, j[k] < x.shape[2 + k])]
        element = x[[batch, group * taken + channel, *j]] * w[[group * taken + channel, own, *offset]]
        return where(every([*map(tidy, lands)]), element, 0)

    if n == 2 and not is_transposed and same_shape([groups, *dilation], [1, 1, 1]):
        result = x.called(catalogue()["conv2d"], w, stride, padding, shape=out.shape)
    else:  # with an axis of its own for the group, each group is one product of matrices
        shape, term = with_axis(out.shape, 1, groups, made), spread if is_transposed else gathered
        long = [size for k, size in enumerate(shape) if k not in (1, 2) or not same(size, 1)]
        apart = Value(shape, lambda i: over(sum_over, [taken, *w.shape[2:]], partial(term, i)))
        result = reshaped(Value.of(reshaped(apart, long).tensor, long), out.shape)
    return result if bias is None else pointwise(add, result, reshaped(bias, [*bias.shape, *[1] * n]))


def _pooled(fold: Fold, out: Result, x: Value, size: Point, stride: Point, dilation: Point) -> Value:
    n = len(size)

    def element(i: Point, t: Point) -> Number:
        return x[[*i[:-n], *[i[k - n] * stride[k] + t[k] * dilation[k] for k in range(n)]]]

    return out.of(lambda i: over(fold, size, partial(element, i))).stored()


def _is_plain(x: Value, size: Point, padding: Point, ceil_mode: bool) -> bool:
    return (x.rank, len(size)) == (4, 2) and not ceil_mode and same_shape(padding, [0, 0])


def _max_pool(n: int, out: Result, x: Value, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    size, stride, padding, dilation = (_each_axis(each, n) for each in (size, stride or size, padding, dilation))
    if _is_plain(x, size, padding, ceil) and dilation == [1, 1]:
        return x.called(catalogue()["max_pool2d"], size, stride, shape=out.shape)
    for k in [k for k in range(n) if padding[k] and dilation[k] > 1]:  # PyTorch's own kernels go wrong otherwise
        require(x.shape[k - n] >= dilation[k], "no window holds only padding")
    return _pooled(max_over, out, _margined(x, padding, ceil, -math.inf), size, stride, dilation)


def _avg_pool(
    n: int,
    out: Result,
    x: Value,
    size: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    by: Any = None,
) -> Value:
    size, stride, padding = (_each_axis(each, n) for each in (size, stride or size, padding))
    if _is_plain(x, size, padding, ceil) and by is None:
        return x.called(catalogue()["avg_pool2d"], size, stride, shape=out.shape)
    sums = _pooled(sum_over, out, _margined(x, padding, ceil, 0.0), size, stride, [1] * n)

    def counted(k: int, place: Number) -> Number:
        start, margin = place * stride[k] - padding[k], padding[k] * counts_padding
        if not ceil and same(margin, padding[k]):
            return size[k]
        return minimum(start + size[k], x.shape[k - n] + margin) - maximum(start, -margin)

    return out.of(lambda i: sums[i] / (by or product([counted(k, i[k - n]) for k in range(n)])))


def _adaptive(fold: Fold, n: int, out: Result, x: Value, *_: Any) -> Value:
    def element(i: Point) -> Number:
        axes = range(x.rank - n, x.rank)
        starts = [i[k] * x.shape[k] // out.shape[k] for k in axes]
        ends = [((i[k] + 1) * x.shape[k] + out.shape[k] - 1) // out.shape[k] for k in axes]
        size = [tidy(end - start) for start, end in zip(starts, ends, strict=True)]
        value = over(fold, size, lambda t: x[[*i[:-n], *[start + k for start, k in zip(starts, t, strict=True)]]])
        return value / product(size) if fold is sum_over else value

    return out.of(element).stored()


for _n in (1, 2, 3):
    RULES[f"max_pool{_n}d"], RULES[f"avg_pool{_n}d"] = partial(_max_pool, _n), partial(_avg_pool, _n)
    RULES[f"adaptive_avg_pool{_n}d"] = partial(_adaptive, sum_over, _n)
    RULES[f"max_pool{_n}d_with_indices"] = lambda *given, n=_n: [_max_pool(n, *given), None]
    RULES[f"adaptive_max_pool{_n}d"] = lambda *given, n=_n: [_adaptive(max_over, n, *given), None]
