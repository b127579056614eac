"""Rules for reading and writing at places that a tensor of integers lists. They say which integers are valid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opsem import ops
from opsem.importing.values import (
    Number,
    Point,
    Result,
    Unsupported,
    Value,
    as_value,
    broadcast,
    every,
    listed,
    pointwise,
    reads,
    rule,
    same,
    same_shape,
    where,
    with_axis,
)
from opsem.spec import exists, for_all, implies, require, sum_over
from opsem.spec.sorts import BOOL
from opsem.spec.terms import Kind


def _for_each(shape: Point, holds: Callable[[Point], Number]) -> Number:
    return for_all(shape, lambda i: holds(listed(i, len(shape))))


def _checked(index: Value, size: Number, least: Number = 0) -> Value:
    require(_for_each(index.shape, lambda i: (least <= index[i]) & (index[i] < size)), "each index is on its axis")
    return index


def require_distinct(x: Value, a: int, label: str) -> None:
    def differs(i: Point) -> Number:
        return for_all(x.shape[a], lambda k: implies(k != i[a], x[i] != x[with_axis(i, a, k)]))

    require(_for_each(x.shape, differs), label)


@rule("embedding")
def _embedding(out: Result, table: Value, rows: Value, *_: Any) -> Value:
    _checked(rows, table.shape[0])
    return out.of(lambda i: table[[rows[i[:-1]], i[-1]]])


@rule("index_select")
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    a = x.axis(dim)
    _checked(index, x.shape[a])
    return out.of(lambda i: x[with_axis(i, a, index[[i[a]]])])


@rule("one_hot")
def _one_hot(out: Result, index: Value, depth: Number) -> Value:
    _checked(index, depth)
    return out.of(lambda i: index[i[:-1]] == i[-1])


@rule("gather")
def _gather(out: Result, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    a = x.axis(dim)
    if same_shape(with_axis(x.shape, a), with_axis(index.shape, a)):
        return x.called(ops.gather, index, a, shape=out.shape)
    _checked(index, x.shape[a])
    return out.of(lambda i: x[with_axis(i, a, index[i])])


def _written(x: Value, box: Point, hits: Callable[..., Number], update: Callable[..., Number], how: str) -> Value:
    """x after `update(i, t)` at each index i, for each point t of a box that `hits(i, t)`."""

    def entry(i: Point) -> Number:
        def hit(t: Any) -> Number:
            return hits(i, listed(t, len(box)))

        if how == "fill":
            return where(exists(box, hit), update(i, [0] * len(box)), x[i])
        arriving = sum_over(box, lambda t: where(hit(t), update(i, listed(t, len(box))), 0))
        return x[i] + arriving if how == "add" else where(exists(box, hit), arriving, x[i])

    return Value(x.shape, entry).stored()


def _scattered(out: Result, x: Value, dim: int, index: Value, source: Any, how: str) -> Value:
    a, updates = x.axis(dim), as_value(source).to(out.sort)
    _checked(index, x.shape[a])
    if how == "set":
        require_distinct(index, a, "no entry is written twice")

    def hits(i: Point, t: Point) -> Number:
        inside = [
            i[k] < index.shape[k] for k in range(x.rank) if k != a and not same_shape([x.shape[k]], [index.shape[k]])
        ]
        return every([*inside, index[with_axis(i, a, *t)] == i[a]])

    return _written(x, [index.shape[a]], hits, lambda i, t: updates[with_axis(i, a, *t)], how)


@rule("scatter.src scatter.value")
def _scatter(out: Result, x: Value, dim: int, index: Value, source: Any) -> Value:
    return _scattered(out, x, dim, index, source, "fill" if as_value(source).is_uniform else "set")


@rule("scatter_add")
def _scatter_add(out: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    a = x.axis(dim)
    if same_shape(with_axis(x.shape, a), with_axis(index.shape, a)) and same_shape(index.shape, source.shape):
        return x.called(ops.scatter_add, index, source, a)
    return _scattered(out, x, dim, index, source, "add")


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
            return _checked(index, size)
        return _checked(index, size, -size).map(lambda k: where(k < 0, k + size, k))


@rule("index.Tensor")
def _index(out: Result, x: Value, indices: list[Value | None]) -> Value:
    at = _Subscript(out, x, indices)
    end = at.start + len(at.box)

    def entry(i: Point) -> Number:
        rest = iter([*i[: at.start], *i[end:]])
        return x[[at.indices[k][i[at.start : end]] if k in at.indices else next(rest) for k in range(x.rank)]]

    return out.of(entry)


@rule("index_put.default")
def _index_put(out: Result, x: Value, indices: list[Any], source: Value, accumulate: bool) -> Value:
    mask, updates = indices[-1], source.to(out.sort)
    if mask.sample.sort is BOOL and not any(indices[:-1]) and not source.rank and not accumulate:
        first = len(indices) - 1
        return pointwise(where, out.of(lambda i: mask[i[first : first + mask.rank]]), updates, x)
    at = _Subscript(out, x, indices)
    how = "add" if accumulate else "fill" if source.is_uniform else "set"
    is_apart = any(index.sample.kind is Kind.VAR and same_shape(index.shape, at.box) for index in at.indices.values())
    if how == "set" and not is_apart:
        if len(at.box) != 1 or len(at.indices) != 1:
            raise Unsupported("with several axes of indices, which may write an entry twice")
        require_distinct(mask, 0, "no entry is written twice")

    rest = [size for k, size in enumerate(x.shape) if k not in at.indices]
    for own, size in zip(source.shape[::-1], [*rest[: at.start], *at.box, *rest[at.start :]][::-1], strict=False):
        require(same(own, 1) or own == size, "the sizes agree")  # export does not check them

    def update(i: Point, t: Point) -> Number:
        rest = [position for k, position in enumerate(i) if k not in at.indices]
        return updates[[*rest[: at.start], *t, *rest[at.start :]]]

    return _written(x, at.box, lambda i, t: every([index[t] == i[k] for k, index in at.indices.items()]), update, how)
