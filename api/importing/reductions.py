"""Rules for sums, maxima, orders and normalisations along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opsem import ops
from opsem.importing.entrywise import power
from opsem.importing.indexing import require_distinct
from opsem.importing.values import (
    RULES,
    Number,
    Point,
    Result,
    Unsupported,
    Value,
    converted,
    listed,
    pointwise,
    product,
    rule,
    same,
    tidy,
    where,
    with_axis,
)
from opsem.importing.views import reshaped
from opsem.spec import (
    Expr,
    count,
    exists,
    exp,
    finite_or_zero,
    for_all,
    log,
    max_over,
    maximum,
    product_over,
    require,
    sqrt,
)
from opsem.spec import sum_over as total
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Kind

Fold = Callable[[Any, Callable[[Expr], Any]], Number]
Dims = int | Sequence[int] | None


def over(fold: Fold, sizes: Point, body: Callable[[Point], Number]) -> Number:
    """A fold over a box, with no binder for a size of 1."""
    long = [k for k, size in enumerate(sizes) if not same(size, 1)]

    def at(t: Point) -> Number:
        return body([t[long.index(k)] if k in long else 0 for k in range(len(sizes))])

    if len(long) < 2:
        return fold(sizes[long[0]], lambda k: at([k])) if long else at([])
    return fold([sizes[k] for k in long], lambda t: at(listed(t, len(long))))


def _min_over(domain: Any, value: Callable[[Expr], Any]) -> Number:
    return -max_over(domain, lambda k: -value(k))


def _axes(x: Value, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.axis, listed)) if x.rank else []


def _size(x: Value, dims: Dims) -> Number:
    return product([x.shape[k] for k in _axes(x, dims)])


def folded(fold: Fold, x: Value, dims: Dims) -> Value:
    """The axes are kept, with size 1."""
    axes = _axes(x, dims)
    kept = [k for k in range(x.rank) if k not in axes]

    def entry(i: Point) -> Number:
        def term(t: Point) -> Number:
            own = dict(zip([*kept, *axes], [*i, *t], strict=True))
            return x[[own[k] for k in range(x.rank)]]

        return over(fold, [x.shape[k] for k in axes], term)

    shape = [1 if k in axes else size for k, size in enumerate(x.shape)]
    return reshaped(Value([x.shape[k] for k in kept], entry).stored(), shape)


def mean(x: Value, dims: Dims) -> Value:
    return folded(total, x, dims).map(lambda a: a / _size(x, dims))


def _reduction(fold: Fold, out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    sort = BOOL if fold in (for_all, exists) else INT if out.sort is BOOL else out.sort
    return reshaped(folded(fold, x.to(sort), dims), out.shape)


_FOLDS: dict[str, Fold] = {
    "sum.default sum.dim_IntList": total,
    "prod": product_over,
    "amax max.default": max_over,
    "amin min.default": _min_over,
    "all": for_all,
    "any": exists,
}
RULES.update({name: partial(_reduction, fold) for names, fold in _FOLDS.items() for name in names.split()})


@rule("mean")
def _mean(out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reshaped(mean(x.to(REAL), dims), out.shape)


@rule("binary_cross_entropy")
def _binary_cross_entropy(out: Result, p: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    """PyTorch's decomposition does not say that its kernel refuses what is not a probability."""
    for each in (p, target):
        require((0 <= each.tensor) & (each.tensor <= 1), "each entry is a probability")
    losses = pointwise(lambda a, t: (t - 1) * maximum(log(1 - a), -100) - t * maximum(log(a), -100), p, target)
    losses = _affine(losses, weight, None)
    return losses if not reduction else _mean(out, losses) if reduction == 1 else _reduction(total, out, losses)


def _centred(x: Value, dims: Dims) -> Value:
    return pointwise(lambda a, m: a - m, x, mean(x, dims)).stored()


@rule("var.correction")
def _variance(out: Result, x: Value, dims: Dims, correction: Number, keepdim: bool) -> Value:
    spare = _size(x, dims) - (1 if correction is None else correction)
    squares = folded(total, _centred(x, dims).map(lambda a: a * a), dims)
    return reshaped(squares.map(lambda a: a / tidy(maximum(spare, 0))), out.shape)


@rule("var_mean.correction")
def _moments(out: Result, x: Value, dims: Dims, correction: Number, keepdim: bool) -> list[Value]:
    return [_variance(out, x, dims, correction, keepdim), _mean(out, x, dims)]


@rule("linalg_vector_norm")
def _norm(out: Result, x: Value, p: float, dims: Dims, keepdim: bool) -> Value:
    if math.isinf(p):
        return _reduction(max_over if p > 0 else _min_over, out, x.map(abs), dims)
    powers = x.map(lambda a: a != 0 if p == 0 else power(a if p % 2 == 0 else abs(a), converted(p, REAL)))
    sums = _reduction(total, out, powers, dims)
    return sums if p in (0, 1) else sums.map(lambda a: power(a, converted(1 / p, REAL)))


@rule("argmax")
def _argmax(out: Result, x: Value, dim: int | None, keepdim: bool) -> Value:
    x = x.to(INT) if x.sample.sort is BOOL else x
    x = reshaped(x, [product(x.shape)]) if dim is None or not x.rank else x
    a = x.axis(dim or 0)
    return reshaped(x.called(ops.argmax, a, shape=with_axis(x.shape, a)), out.shape)


@rule("argmin")
def _argmin(out: Result, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _argmax(out, x.map(lambda a: -a), dim, keepdim)


@rule("max.dim")
def _max(out: Result, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [_reduction(max_over, out, x, dim), _argmax(out, x, dim, keepdim)]


@rule("min.dim")
def _min(out: Result, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [_reduction(_min_over, out, x, dim), _argmin(out, x, dim, keepdim)]


def _along(name: str, out: Result, x: Value, dim: int, *_: Any) -> Value:
    x = x if x.rank else reshaped(x, [1])
    return reshaped(x.to(out.sort).called(getattr(ops, name), x.axis(dim)), out.shape)


RULES.update({f"_{name}": partial(_along, name) for name in ("softmax", "log_softmax")})
RULES["cumsum"] = partial(_along, "cumsum")


@rule("logsumexp")
def _logsumexp(out: Result, x: Value, dims: Dims, keepdim: bool) -> Value:
    x = x.to(REAL)
    for a in reversed(_axes(x, dims)):
        x = x.called(ops.logsumexp, a, shape=with_axis(x.shape, a))
    return reshaped(x, out.shape)


def _running(fold: Fold, out: Result, x: Value, dim: int) -> Value:
    a, x = x.axis(dim), x.to(out.sort)
    return out.of(lambda i: fold(i[a] + 1, lambda k: x[with_axis(i, a, k)])).stored()


RULES["cumprod"] = partial(_running, product_over)
RULES["cummax"] = lambda *given: [_running(max_over, *given), None]
RULES["cummin"] = lambda *given: [_running(_min_over, *given), None]


@rule("logcumsumexp")
def _logcumsumexp(out: Result, x: Value, dim: int) -> Value:
    a, shift = x.axis(dim), _running(max_over, out, x, dim).map(finite_or_zero)
    return out.of(lambda i: log(total(i[a] + 1, lambda k: exp(x[with_axis(i, a, k)] - shift[i]))) + shift[i]).stored()


def _order(x: Value, a: int, descending: bool, shape: Point) -> Value:
    """The positions in their stable order, by counting what comes before each. A NaN is the largest."""
    is_computed = x.sample.kind is not Kind.READ or x.sample.args[0].kind is not Kind.VAR

    def before(i: Point) -> Number:
        """In counts of one comparison each, which run by sorting."""

        def among(n: Number, holds: Callable[[Expr], Number]) -> Number:
            return count(n, lambda k: holds(x[with_axis(i, a, k)]))

        mine, nans = x[i], among(x.shape[a], lambda other: other != other)

        def is_beyond(k: Expr) -> Number:
            other = x[with_axis(i, a, k)]
            holds = mine < other if descending else other < mine
            return (k != i[a]) & holds if is_computed else holds  # rounding leaves it open against itself

        beyond = count(x.shape[a], is_beyond)
        first = where(mine != mine, 0 if descending else x.shape[a] - nans, beyond + nans * int(descending))
        return first + where(mine != mine, among(i[a], lambda v: v != v), among(i[a], lambda other: other == mine))

    place = Value(x.shape, before).stored()
    return Value(
        shape, lambda i: max_over(x.shape[a], lambda k: where(place[with_axis(i, a, k)] == i[a], k, 0))
    ).stored()


@rule("sort")
def _sort(out: Result, x: Value, dim: int, descending: bool, stable: bool = False) -> list[Any]:
    a, x = x.axis(dim), x if x.whole is not None else x.stored()
    order = _order(x, a, descending, out.shape)

    def positions() -> Value:
        if not stable:  # kernels differ on a tie
            require_distinct(x, a, "the entries that are ranked differ")
        return order

    return [out.of(lambda i: x[with_axis(i, a, order[i])]), positions]


@rule("topk")
def _topk(out: Result, x: Value, k: Number, dim: int, largest: bool, is_sorted: bool) -> list[Any]:
    if not is_sorted:
        raise Unsupported("with sorted=False, which leaves the order open")
    return _sort(out, x, dim, largest)


@rule("kthvalue")
def _kth(out: Result, x: Value, k: Number, dim: int, keepdim: bool) -> list[Any]:
    a = x.axis(dim)
    ordered = _sort(replace(out, shape=x.shape), x, a, False)[0]
    return [reshaped(Value(with_axis(x.shape, a, 1), lambda i: ordered[with_axis(i, a, k - 1)]), out.shape), None]


@rule("median.dim")
def _median(out: Result, x: Value, dim: int, keepdim: bool) -> list[Any]:
    """The lower of two middle entries, and NaN if there is one."""
    middle, top = _kth(out, x, (x.shape[dim] + 1) // 2, dim, keepdim)[0], _reduction(max_over, out, x, dim)
    return [pointwise(lambda a, b: where(b != b, b, a), middle, top), None]


@rule("median.default")
def _median_of_all(out: Result, x: Value) -> Any:
    return _median(out, reshaped(x, [product(x.shape)]), 0, False)[0]


@rule("_cdist_forward")
def _distances(out: Result, a: Value, b: Value, p: float, mode: Any) -> Value:
    rows, columns = reshaped(a, [*a.shape[:-1], 1, a.shape[-1]]), reshaped(b, [*b.shape[:-2], 1, *b.shape[-2:]])
    return _norm(out, pointwise(lambda u, v: u - v, rows, columns), p, -1, False)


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
        return x.called(ops.layer_norm, _or_filled(weight, row, 1.0), _or_filled(bias, row, 0.0), eps)
    axes = range(-len(row), 0)
    return _affine(_unit_rms(_centred(x, axes), axes, eps), weight, bias)


def default_eps(dtype: torch.dtype) -> float:
    """What rms_norm adds if it is given nothing."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


@rule("rms_norm")
def _rms_norm(out: Result, x: Value, row: Point, weight: Value | None, eps: float | None) -> Value:
    eps = default_eps(out.dtype) if eps is None else eps
    if len(row) == 1 and eps > 0:
        return x.called(ops.rms_norm, _or_filled(weight, row, 1.0), eps)
    return _affine(_unit_rms(x, range(-len(row), 0), eps), weight, None)


def _for_channels(x: Value, *vectors: Value | None) -> list[Any]:
    return [vector and reshaped(vector, [x.shape[1], *[1] * (x.rank - 2)]) for vector in vectors]


@rule("group_norm")
def _group_norm(out: Result, x: Value, groups: Number, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    width = 1 if same(groups, x.shape[1]) else tidy(x.shape[1] // groups)
    split = Value(with_axis(x.shape, 1, groups, width), lambda i: x[[i[0], i[1] * width + i[2], *i[3:]]])
    scaled = _unit_rms(_centred(split, range(2, split.rank)), range(2, split.rank), eps)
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
