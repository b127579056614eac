"""Rules for the normalising layers."""

from collections.abc import Sequence
from typing import Any

import torch

from opsem.frontends.torch.rules.reductions import centred, mean
from opsem.frontends.torch.rules.values import (
    Number,
    Point,
    Result,
    Value,
    pointwise,
    rule,
    same,
    tidy,
    with_axis,
)
from opsem.frontends.torch.rules.views import reshaped
from opsem.spec import (
    sqrt,
)
from opsem.spec.operators import catalogue


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else pointwise(lambda a, w: a * w, x, weight)
    return x if bias is None else pointwise(lambda a, b: a + b, x, bias)


def _unit_rms(x: Value, axes: Sequence[int], eps: Number) -> Value:
    """Over any axes. Merging them into the one row that rms_norm takes would turn each read into a gather."""
    return pointwise(lambda a, square: a / sqrt(square + eps), x, mean(x.map(lambda a: a * a), axes))


def _or_filled(given: Value | None, shape: Point, fill: float) -> Value:
    return Value(shape, lambda _: fill) if given is None else given


@rule("layer_norm")
def _layer_norm(out: Result, x: Value, row: Point, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    if len(row) == 1 and eps > 0:
        return x.called(catalogue()["layer_norm"], _or_filled(weight, row, 1.0), _or_filled(bias, row, 0.0), eps)
    axes = range(-len(row), 0)
    return _affine(_unit_rms(centred(x, axes), axes, eps), weight, bias)


def default_eps(dtype: torch.dtype) -> float:
    """What rms_norm adds if it is given nothing."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


@rule("rms_norm")
def _rms_norm(out: Result, x: Value, row: Point, weight: Value | None, eps: float | None) -> Value:
    eps = default_eps(out.dtype) if eps is None else eps
    if len(row) == 1 and eps > 0:
        return x.called(catalogue()["rms_norm"], _or_filled(weight, row, 1.0), eps)
    return _affine(_unit_rms(x, range(-len(row), 0), eps), weight, None)


def _for_channels(x: Value, *vectors: Value | None) -> list[Any]:
    return [vector and reshaped(vector, [x.shape[1], *[1] * (x.rank - 2)]) for vector in vectors]


@rule("group_norm")
def _group_norm(out: Result, x: Value, groups: Number, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    width = 1 if same(groups, x.shape[1]) else tidy(x.shape[1] // groups)
    split = Value(with_axis(x.shape, 1, groups, width), lambda i: x[[i[0], i[1] * width + i[2], *i[3:]]])
    scaled = _unit_rms(centred(split, range(2, split.rank)), range(2, split.rank), eps)
    return _affine(reshaped(scaled, x.shape), *_for_channels(x, weight, bias))


@rule("instance_norm")
def _instance_norm(
    out: Result, x: Value, weight: Any, bias: Any, centre: Any, spread: Any, is_own: bool, _: Any, eps: float, *__: Any
) -> Value:
    if is_own:
        return _group_norm(out, x, x.shape[1], weight, bias, eps)
    return _by_statistics(out, x, weight, bias, centre, spread, None, eps)[0]


@rule("_native_batch_norm_legit_no_training")
def _by_statistics(
    out: Result, x: Value, weight: Any, bias: Any, centre: Any, spread: Any, _: Any, eps: float
) -> list[Value]:
    scaled = pointwise(lambda a, m, v: (a - m) / sqrt(v + eps), x, *_for_channels(x, centre, spread))
    return [_affine(scaled, *_for_channels(x, weight, bias))]
