"""Rules for sorting, and for what is picked from a sorted axis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opsem.frontends.torch.rules.indexing import require_distinct
from opsem.frontends.torch.rules.reductions import reduction
from opsem.frontends.torch.rules.values import (
    Number,
    Point,
    Result,
    Unsupported,
    Value,
    pointwise,
    product,
    rule,
    where,
    with_axis,
)
from opsem.frontends.torch.rules.views import reshaped
from opsem.spec import (
    Expr,
    count,
    max_over,
)
from opsem.spec.terms import Kind

RANKED = "the elements that are ranked differ"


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
            require_distinct(x, a, RANKED)
        return replace(order, below=x.shape[a])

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
    """The lower of two middle elements, and NaN if there is one."""
    middle, top = _kth(out, x, (x.shape[dim] + 1) // 2, dim, keepdim)[0], reduction(max_over, out, x, dim)
    return [pointwise(lambda a, b: where(b != b, b, a), middle, top), None]


@rule("median.default")
def _median_of_all(out: Result, x: Value) -> Any:
    return _median(out, reshaped(x, [product(x.shape)]), 0, False)[0]
