"""Rules for reading and writing at places that a tensor of integers lists. They say which integers are valid."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opsem.differential.generating.solver import formula
from opsem.frontends.torch.rules.values import (
    Number,
    Point,
    Result,
    Unsupported,
    Value,
    as_value,
    broadcast,
    converted,
    every,
    listed,
    min_over,
    pointwise,
    reads,
    rule,
    same,
    same_shape,
    where,
    with_axis,
)
from opsem.spec import (
    Expr,
    count,
    exists,
    for_all,
    implies,
    max_over,
    maximum,
    minimum,
    product_over,
    require,
    sum_over,
)
from opsem.spec.expr import lift
from opsem.spec.operators import catalogue
from opsem.spec.sorts import BOOL, REAL
from opsem.spec.terms import Kind


def _for_each(shape: Point, holds: Callable[[Point], Number]) -> Number:
    return for_all(shape, lambda i: holds(listed(i, len(shape))))


def _checked(out: Result, index: Value, size: Number, least: Number = 0) -> Value:
    """Positions that come from the data can be any, so the axis has to hold them all, if the example's does."""
    if index.below is not None and formula(lift(index.below <= size))(out.example):
        require(index.below <= size, "the axis has room for every position")
    require(_for_each(index.shape, lambda i: (least <= index[i]) & (index[i] < size)), "each index is on its axis")
    return index


def _require_sizes(given: Point, wanted: Point) -> None:
    """For operations whose sizes export does not check. An axis of 1 broadcasts."""
    for own, size in zip(given[::-1], wanted[::-1], strict=False):
        require(same(own, 1) or own == size, "the sizes agree")


def require_distinct(x: Value, a: int, label: str) -> None:
    def differs(i: Point) -> Number:
        return for_all(x.shape[a], lambda k: implies(k != i[a], x[i] != x[with_axis(i, a, k)]))

    require(_for_each(x.shape, differs), label)


@dataclass(frozen=True)
class _Arrivals:
    """The updates of one element: `value(t)` for each point t of a box at which `hits(t)`."""

    box: Point
    hits: Callable[[Any], Number]
    value: Callable[[Any], Number]

    def any(self) -> Number:
        return exists(self.box, self.hits)

    def folded(self, fold: Callable[..., Number], neutral: Number) -> Number:
        return fold(self.box, lambda t: where(self.hits(t), self.value(t), neutral))


type Combine = Callable[[Expr, _Arrivals], Number]
"""Gives an element from what it was and what arrives."""


def _fill(old: Expr, new: _Arrivals) -> Number:
    """All updates are one value."""
    return where(new.any(), new.value([0] * len(new.box)), old)


def _set(old: Expr, new: _Arrivals) -> Number:
    """At most one arrives."""
    return where(new.any(), new.folded(sum_over, 0), old)


def _add(old: Expr, new: _Arrivals) -> Number:
    return old + new.folded(sum_over, 0)


def _reduce(how: str, include_self: bool, old: Expr, new: _Arrivals) -> Number:
    if old.term.sort is not REAL and how != "sum" and not (include_self and how != "mean"):
        raise Unsupported(f"with reduce={how!r} and include_self={include_self} on integers")
    if how == "prod":
        value = new.folded(product_over, 1) * (old if include_self else 1)
    elif how in ("amax", "amin"):
        fold, pick, neutral = (max_over, maximum, -math.inf) if how == "amax" else (min_over, minimum, math.inf)
        value = pick(old, new.folded(fold, old)) if include_self else new.folded(fold, neutral)
    else:
        value = _add(old, new) if include_self else new.folded(sum_over, 0)
        value = value / (count(new.box, new.hits) + int(include_self)) if how == "mean" else value
    return value if include_self else where(new.any(), value, old)


@rule("embedding")
def _embedding(out: Result, table: Value, rows: Value, *_: Any) -> Value:
    _checked(out, rows, table.shape[0])
    return out.of(lambda i: table[[rows[i[:-1]], i[-1]]])


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    out: Result,
    table: Value,
    rows: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding_row: int,
) -> list[Value]:
    """Bag b has the rows from offsets[b] up to the next offset. An empty bag gives zeros."""
    (n,), (listed_offsets,) = _checked(out, rows, table.shape[0]).shape, offsets.shape
    _require_sizes(weights.shape if weights else [], [n])
    require(listed_offsets >= 1 + include_last_offset, "there is a bag")
    require(offsets[[0]] == 0, "the first bag starts at 0")
    require(_for_each(offsets.shape, lambda b: (0 <= offsets[b]) & (offsets[b] <= n)), "each offset is in the rows")
    require(_for_each([listed_offsets - 1], lambda b: offsets[b] <= offsets[[b[0] + 1]]), "the offsets are in order")
    if include_last_offset:
        require(offsets[[listed_offsets - 1]] == n, "the last offset is the number of rows")

    def element(i: Point) -> Number:
        bag, column = i
        end = where(bag + 1 < listed_offsets, offsets[[bag + 1]], n)
        members = _Arrivals(
            [n],
            lambda t: every([offsets[[bag]] <= t[0], t[0] < end, padding_row < 0 or rows[[t[0]]] != padding_row]),
            lambda t: table[[rows[[t[0]]], column]] * (weights[[t[0]]] if weights else 1),
        )
        return _reduce(("sum", "mean", "amax")[mode], False, converted(0, REAL), members)

    return [out.of(element).stored()]


@rule("index_select")
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    a = x.axis(dim)
    _checked(out, index, x.shape[a])
    return out.of(lambda i: x[with_axis(i, a, index[[i[a]]])])


@rule("one_hot")
def _one_hot(out: Result, index: Value, depth: Number) -> Value:
    _checked(out, index, depth)
    return out.of(lambda i: index[i[:-1]] == i[-1])


@rule("gather")
def _gather(out: Result, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    a = x.axis(dim)
    if same_shape(with_axis(x.shape, a), with_axis(index.shape, a)):
        return x.called(catalogue()["gather"], index, a, shape=out.shape)
    _checked(out, index, x.shape[a])
    return out.of(lambda i: x[with_axis(i, a, index[i])])


def _written(
    x: Value, box: Point, hits: Callable[..., Number], update: Callable[..., Number], combine: Combine
) -> Value:
    """x after `update(i, t)` at each index i, for each point t of a box that `hits(i, t)`."""

    def element(i: Point) -> Number:
        arrivals = _Arrivals(box, lambda t: hits(i, listed(t, len(box))), lambda t: update(i, listed(t, len(box))))
        return combine(x[i], arrivals)

    return Value(x.shape, element).stored()


def _scattered(out: Result, x: Value, dim: int, index: Value, source: Any, combine: Combine) -> Value:
    a, updates = x.axis(dim), as_value(source).to(out.sort)
    _checked(out, index, x.shape[a])
    if combine is _set:
        require_distinct(index, a, "no element is written twice")

    def hits(i: Point, t: Point) -> Number:
        inside = [
            i[k] < index.shape[k] for k in range(x.rank) if k != a and not same_shape([x.shape[k]], [index.shape[k]])
        ]
        return every([*inside, index[with_axis(i, a, *t)] == i[a]])

    return _written(x, [index.shape[a]], hits, lambda i, t: updates[with_axis(i, a, *t)], combine)


@rule("scatter.src scatter.value")
def _scatter(out: Result, x: Value, dim: int, index: Value, source: Any) -> Value:
    return _scattered(out, x, dim, index, source, _fill if as_value(source).is_uniform else _set)


@rule("scatter_add")
def _scatter_add(out: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    a = x.axis(dim)
    if same_shape(with_axis(x.shape, a), with_axis(index.shape, a)) and same_shape(index.shape, source.shape):
        return x.called(catalogue()["scatter_add"], index, source, a)
    return _scattered(out, x, dim, index, source, _add)


@rule("scatter_reduce.two")
def _scatter_reduce(
    out: Result, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool
) -> Value:
    return _scattered(out, x, dim, index, source, partial(_reduce, how, include_self))


@rule("index_reduce")
def _index_reduce(out: Result, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool) -> Value:
    a = x.axis(dim)
    shape = with_axis(x.shape, a, index.shape[0])
    _require_sizes(source.shape, shape)
    return _scatter_reduce(out, x, a, Value(shape, lambda i: index[[i[a]]]), source, how, include_self)


class _Subscript:
    """NumPy's advanced indexing: the index tensors broadcast to a box, which takes the place of their axes."""

    def __init__(self, out: Result, x: Value, indices: list[Value | None]) -> None:
        given = {k: index for k, index in enumerate(indices) if index is not None}
        if any(index.sample.sort is BOOL for index in given.values()):
            raise Unsupported("with a mask, whose values would decide a size; torch.where is")
        self.indices = {k: self._from_front(out, index, x.shape[k]) for k, index in given.items()}
        self.box = broadcast([index.shape for index in given.values()])
        self.start = min(given) if max(given) - min(given) < len(given) else 0

    @staticmethod
    def _from_front(out: Result, index: Value, size: Number) -> Value:
        """An argument's indices may count from the end only if its example's do. Few kernels allow for that."""
        sources = {read.args[0] for read in reads(index.sample)}
        if sources.isdisjoint(out.signed) and (sources or index.sample.kind is Kind.VAR):
            return _checked(out, index, size)
        return _checked(out, index, size, -size).map(lambda k: where(k < 0, k + size, k))


@rule("index.Tensor")
def _index(out: Result, x: Value, indices: list[Value | None]) -> Value:
    at = _Subscript(out, x, indices)
    end = at.start + len(at.box)

    def element(i: Point) -> Number:
        rest = iter([*i[: at.start], *i[end:]])
        return x[[at.indices[k][i[at.start : end]] if k in at.indices else next(rest) for k in range(x.rank)]]

    return out.of(element)


@rule("index_put.default")
def _index_put(out: Result, x: Value, indices: list[Any], source: Value, accumulate: bool) -> Value:
    mask, updates = indices[-1], source.to(out.sort)
    if mask.sample.sort is BOOL and not any(indices[:-1]) and not source.rank and not accumulate:
        first = len(indices) - 1
        return pointwise(where, out.of(lambda i: mask[i[first : first + mask.rank]]), updates, x)
    at = _Subscript(out, x, indices)
    combine = _add if accumulate else _fill if source.is_uniform else _set
    is_apart = any(index.sample.kind is Kind.VAR and same_shape(index.shape, at.box) for index in at.indices.values())
    if combine is _set and not is_apart:
        if len(at.box) != 1 or len(at.indices) != 1:
            raise Unsupported("with several axes of indices, which may write an element twice")
        require_distinct(mask, 0, "no element is written twice")

    rest = [size for k, size in enumerate(x.shape) if k not in at.indices]
    _require_sizes(source.shape, [*rest[: at.start], *at.box, *rest[at.start :]])

    def update(i: Point, t: Point) -> Number:
        rest = [position for k, position in enumerate(i) if k not in at.indices]
        return updates[[*rest[: at.start], *t, *rest[at.start :]]]

    def hits(i: Point, t: Point) -> Number:
        return every([index[t] == i[k] for k, index in at.indices.items()])

    return _written(x, at.box, hits, update, combine)
