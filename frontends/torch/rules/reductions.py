"""Rules for sums, maxima and their kin along axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opsem.frontends.torch.rules.elementwise import power
from opsem.frontends.torch.rules.values import (
    RULES,
    Number,
    Point,
    Result,
    Value,
    converted,
    listed,
    min_over,
    pointwise,
    product,
    rule,
    same,
    tidy,
    with_axis,
)
from opsem.frontends.torch.rules.views import reshaped
from opsem.spec import (
    Expr,
    exists,
    exp,
    finite_or_zero,
    for_all,
    log,
    max_over,
    maximum,
    product_over,
    require,
    sum_over,
)
from opsem.spec.operators import catalogue
from opsem.spec.sorts import BOOL, INT, REAL

type Fold = Callable[[Any, Callable[[Expr], Any]], Number]
type Dims = int | Sequence[int] | None
_UNREDUCED, _MEAN = 0, 1
"""How ATen numbers the reductions of a loss."""


def over(fold: Fold, sizes: Point, body: Callable[[Point], Number]) -> Number:
    """A fold over a box, with no binder for a size of 1."""
    long = [k for k, size in enumerate(sizes) if not same(size, 1)]

    def at(t: Point) -> Number:
        return body([t[long.index(k)] if k in long else 0 for k in range(len(sizes))])

    if len(long) < 2:
        return fold(sizes[long[0]], lambda k: at([k])) if long else at([])
    return fold([sizes[k] for k in long], lambda t: at(listed(t, len(long))))


def _axes(x: Value, dims: Dims) -> list[int]:
    given = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.axis, given)) if x.rank else []


def _size(x: Value, dims: Dims) -> Number:
    return product([x.shape[k] for k in _axes(x, dims)])


def folded(fold: Fold, x: Value, dims: Dims) -> Value:
    """The axes are kept, with size 1."""
    axes = _axes(x, dims)
    kept = [k for k in range(x.rank) if k not in axes]

    def element(i: Point) -> Number:
        def term(t: Point) -> Number:
            own = dict(zip([*kept, *axes], [*i, *t], strict=True))
            return x[[own[k] for k in range(x.rank)]]

        return over(fold, [x.shape[k] for k in axes], term)

    shape = [1 if k in axes else size for k, size in enumerate(x.shape)]
    return reshaped(Value([x.shape[k] for k in kept], element).stored(), shape)


def mean(x: Value, dims: Dims) -> Value:
    return folded(sum_over, x, dims).map(lambda a: a / _size(x, dims))


def reduction(fold: Fold, out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    sort = BOOL if fold in (for_all, exists) else INT if out.sort is BOOL else out.sort
    return reshaped(folded(fold, x.to(sort), dims), out.shape)


_FOLDS: dict[str, Fold] = {
    "sum.default sum.dim_IntList": sum_over,
    "prod": product_over,
    "amax max.default": max_over,
    "amin min.default": min_over,
    "all": for_all,
    "any": exists,
}
RULES.update({name: partial(reduction, fold) for names, fold in _FOLDS.items() for name in names.split()})


@rule("mean")
def _mean(out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reshaped(mean(x.to(REAL), dims), out.shape)


@rule("binary_cross_entropy")
def _binary_cross_entropy(out: Result, p: Value, target: Value, weight: Value | None, how: int) -> Value:
    """PyTorch's decomposition does not say that its kernel refuses what is not a probability."""
    for each in (p, target):
        require((0 <= each.tensor) & (each.tensor <= 1), "each element is a probability")
    losses = pointwise(lambda a, t: (t - 1) * maximum(log(1 - a), -100) - t * maximum(log(a), -100), p, target)
    losses = losses if weight is None else pointwise(lambda a, w: a * w, losses, weight)
    if how == _UNREDUCED:
        return losses
    return _mean(out, losses) if how == _MEAN else reduction(sum_over, out, losses)


def centred(x: Value, dims: Dims) -> Value:
    return pointwise(lambda a, m: a - m, x, mean(x, dims)).stored()


@rule("var.correction")
def _variance(out: Result, x: Value, dims: Dims, correction: Number, keepdim: bool) -> Value:
    spare = _size(x, dims) - (1 if correction is None else correction)
    squares = folded(sum_over, centred(x, dims).map(lambda a: a * a), dims)
    return reshaped(squares.map(lambda a: a / tidy(maximum(spare, 0))), out.shape)


@rule("var_mean.correction")
def _moments(out: Result, x: Value, dims: Dims, correction: Number, keepdim: bool) -> list[Value]:
    return [_variance(out, x, dims, correction, keepdim), _mean(out, x, dims)]


@rule("linalg_vector_norm")
def _norm(out: Result, x: Value, p: float, dims: Dims, keepdim: bool) -> Value:
    if math.isinf(p):
        return reduction(max_over if p > 0 else min_over, out, x.map(abs), dims)
    powers = x.map(lambda a: a != 0 if p == 0 else power(a if p % 2 == 0 else abs(a), converted(p, REAL)))
    sums = reduction(sum_over, out, powers, dims)
    return sums if p in (0, 1) else sums.map(lambda a: power(a, converted(1 / p, REAL)))


@rule("argmax")
def _argmax(out: Result, x: Value, dim: int | None, keepdim: bool) -> Value:
    x = x.to(INT) if x.sample.sort is BOOL else x
    x = reshaped(x, [product(x.shape)]) if dim is None or not x.rank else x
    a = x.axis(dim or 0)
    positions = x.called(catalogue()["argmax"], a, shape=with_axis(x.shape, a))
    return replace(reshaped(positions, out.shape), below=x.shape[a])


@rule("argmin")
def _argmin(out: Result, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _argmax(out, x.map(lambda a: -a), dim, keepdim)


@rule("max.dim")
def _max(out: Result, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [reduction(max_over, out, x, dim), _argmax(out, x, dim, keepdim)]


@rule("min.dim")
def _min(out: Result, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [reduction(min_over, out, x, dim), _argmin(out, x, dim, keepdim)]


def _along(name: str, out: Result, x: Value, dim: int, *_: Any) -> Value:
    x = x if x.rank else reshaped(x, [1])
    return reshaped(x.to(out.sort).called(catalogue()[name], x.axis(dim)), out.shape)


RULES.update({f"_{name}": partial(_along, name) for name in ("softmax", "log_softmax")})
RULES["cumsum"] = partial(_along, "cumsum")


@rule("logsumexp")
def _logsumexp(out: Result, x: Value, dims: Dims, keepdim: bool) -> Value:
    x = x.to(REAL)
    for a in reversed(_axes(x, dims)):
        x = x.called(catalogue()["logsumexp"], a, shape=with_axis(x.shape, a))
    return reshaped(x, out.shape)


def _running(fold: Fold, out: Result, x: Value, dim: int) -> Value:
    a, x = x.axis(dim), x.to(out.sort)
    return out.of(lambda i: fold(i[a] + 1, lambda k: x[with_axis(i, a, k)])).stored()


RULES["cumprod"] = partial(_running, product_over)
RULES["cummax"] = lambda *given: [_running(max_over, *given), None]
RULES["cummin"] = lambda *given: [_running(min_over, *given), None]


@rule("logcumsumexp")
def _logcumsumexp(out: Result, x: Value, dim: int) -> Value:
    a, shift = x.axis(dim), _running(max_over, out, x, dim).map(finite_or_zero)
    return out.of(
        lambda i: log(sum_over(i[a] + 1, lambda k: exp(x[with_axis(i, a, k)] - shift[i]))) + shift[i]
    ).stored()


@rule("_cdist_forward")
def _distances(out: Result, a: Value, b: Value, p: float, mode: Any) -> Value:
    rows, columns = reshaped(a, [*a.shape[:-1], 1, a.shape[-1]]), reshaped(b, [*b.shape[:-2], 1, *b.shape[-2:]])
    return _norm(out, pointwise(lambda u, v: u - v, rows, columns), p, -1, False)
