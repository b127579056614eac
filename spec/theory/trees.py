"""Sums in a fixed order.

Each definition takes the addition as an argument, and the laws assume nothing about it. So two sums that are
proved equal are the same tree of additions, and have the same bits in any arithmetic.
"""

from collections.abc import Callable

from opsem.spec.definitions import abstraction, definition
from opsem.spec.parameters import Int, Nat, Real, Row
from opsem.spec.primitives import maximum, recurse, require, sequence, where

type Addition = Callable[[Real, Real], Real]


@abstraction
def pw(p: Nat) -> Int:
    """2 to the power p."""
    return 2**p


@definition
def spass(add: Addition, row: Row) -> Row:
    """Neighbours added in pairs. An odd last cell is carried up."""
    return sequence(
        (row.len + 1) // 2, lambda k: where(2 * k + 1 < row.len, add(row[2 * k], row[2 * k + 1]), row[2 * k])
    )


@abstraction
def passes(add: Addition, r: Nat, row: Row) -> Row:
    """r passes over a row."""
    return recurse(r, row, lambda _, previous: spass(add, previous))


@definition
def tree(add: Addition, row: Row) -> Real:
    """The one cell that passes leave. As many passes as cells are more than enough."""
    require(row.len >= 1, "the row is not empty")
    return passes(add, row.len, row)[0]


@abstraction
def balanced(add: Addition, p: Nat, row: Row) -> Row:
    """From each cell on, the next 2ᵖ cells as a balanced tree: the tree of one half plus that of the other."""
    return recurse(
        p, row, lambda k, half: sequence(maximum(half.len - pw(k), 0), lambda i: add(half[i], half[i + pw(k)]))
    )


@definition
def bal(add: Addition, p: Nat, i: Nat, row: Row) -> Real:
    """The 2ᵖ cells from cell i as a balanced tree."""
    require(i + pw(p) <= row.len, "the cells are in the row")
    return balanced(add, p, row)[i]


@definition
def blocks(add: Addition, p: Nat, k: Nat, lo: Nat, row: Row) -> Row:
    """k balanced trees of 2ᵖ cells each, from cell lo. With p = 0 they are the cells themselves."""
    require(lo + k * pw(p) <= row.len, "the cells are in the row")
    return sequence(k, lambda b: bal(add, p, lo + b * pw(p), row))


@abstraction
def left_to_right(add: Addition, n: Nat, row: Row) -> Real:
    """The first n cells, each added to the sum of those before it."""
    require((1 <= n) & (n <= row.len), "there is a cell, and the cells are in the row")
    return recurse(n - 1, row[0], lambda k, so_far: add(so_far, row[k + 1]))
