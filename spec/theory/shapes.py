"""Shapes, indices and axes."""

from typing import Any

from opsem.spec.definitions import abstraction, definition
from opsem.spec.expr import Expr, lift
from opsem.spec.parameters import Bool, Index, Int, Nat, Shape, Tensor
from opsem.spec.primitives import for_all, implies, max_over, product_over, require, sequence, sum_over, where
from opsem.spec.sorts import INT


@definition
def rank(s: Shape) -> Int:
    """The number of axes."""
    return s.len


@abstraction
def numel(s: Shape) -> Int:
    """The number of elements: the product of the sizes."""
    return product_over(s.len, lambda k: s[k])


@definition
def at1(s: Shape, k: Nat) -> Int:
    """The size of axis k, and 1 past the last axis."""
    return where(k < s.len, s[k], 1)


@definition
def remove(s: Index, k: Nat) -> Index:
    """s without axis k. Past the last axis it is s."""
    return sequence(where(k < s.len, s.len - 1, s.len), lambda p: where(p < k, s[p], s[p + 1]))


@definition
def insert(s: Index, k: Nat, v: Int) -> Index:
    """s with v as a new axis k."""
    require(k <= s.len, "the new axis is at most one past the last")
    return sequence(s.len + 1, lambda p: where(p < k, s[p], where(p == k, v, s[p - 1])))


@definition
def setd(s: Index, k: Nat, v: Int) -> Index:
    """s with v on axis k. Past the last axis it is s."""
    return sequence(s.len, lambda p: where(p == k, v, s[p]))


@definition
def append(a: Index, b: Index) -> Index:
    """The axes of a, then those of b."""
    return sequence(a.len + b.len, lambda p: where(p < a.len, a[p], b[p - a.len]))


def join(first: Any, *rest: Any) -> Index:
    """Sequences and single integers, end to end."""
    result, *parts = [Expr(lift([part] if lift(part).sort is INT else part)) for part in (first, *rest)]
    for part in parts:
        result = append(result, part)
    return result


@definition
def ones_then(n: Nat, s: Shape) -> Shape:
    """n ones, then s."""
    return sequence(n + s.len, lambda p: where(p < n, 1, s[p - n]))


@definition
def pad(s: Shape, r: Nat) -> Shape:
    """s with ones in front, up to rank r."""
    return ones_then(where(s.len <= r, r - s.len, 0), s)


@abstraction
def inner(s: Shape, k: Nat) -> Int:
    """The product of the sizes after axis k: its row-major stride.

    Example:
        inner(s=[2, 3, 4], k=0)
    """
    return product_over(s.len - k - 1, lambda p: s[k + 1 + p])


@abstraction
def flatten(s: Shape, i: Index) -> Int:
    """The row-major position of index i.

    Example:
        flatten(s=[2, 3, 4], i=[1, 0, 2])
    """
    require(i.len == s.len, "one coordinate for each axis")
    return sum_over(s.len, lambda k: i[k] * inner(s, k))


@abstraction
def unflatten(s: Shape, j: Int) -> Index:
    """The index at row-major position j.

    Example:
        unflatten(s=[2, 3, 4], j=14)
    """
    require(s >= 1, "the shape is not empty")
    return sequence(s.len, lambda k: j // inner(s, k) % s[k])


@definition
def is_permutation(p: Index) -> Bool:
    """p lists each of its own positions once."""
    distinct = for_all(p.len, lambda k: for_all(p.len, lambda m: implies(p[k] == p[m], k == m)))
    return (0 <= p) & (p < p.len) & distinct


@abstraction
def inverse(p: Index) -> Index:
    """For each number, where the permutation p lists it."""
    return sequence(p.len, lambda a: max_over(p.len, lambda k: where(p[k] == a, k, 0)))


@definition
def compose(s: Index, p: Index) -> Index:
    """The elements of s in the order that p lists."""
    require((0 <= p) & (p < s.len), "p lists positions of s")
    return sequence(p.len, lambda k: s[p[k]])


@definition
def from_front(axis: Int, rank: Int) -> Int:
    """An axis counted from the front. A negative one counts from the back."""
    return where(axis < 0, axis + rank, axis)


def axis_of(x: Tensor, axis: Int) -> Int:
    """Require that x has this axis, and count it from the front."""
    require((-x.rank <= axis) & (axis < x.rank), "the axis is in [-rank, rank)")
    return from_front(axis, x.rank)


def nonempty_axis(x: Tensor, axis: Int) -> Int:
    """The same, for an axis that must have an element."""
    a = axis_of(x, axis)
    require(x.shape[a] >= 1, "the axis is not empty")
    return a
