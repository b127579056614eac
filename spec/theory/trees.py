"""Sums in a fixed order.

Each definition takes the addition as an argument, and the laws assume nothing about it. So two sums that are
proved equal are the same tree of additions, and have the same bits in any arithmetic.
"""

from collections.abc import Callable

from opsem.spec.definitions import abstraction, definition
from opsem.spec.parameters import Int, Nat, Real, Row
from opsem.spec.words import recurse, require, sequence, where

Addition = Callable[[Real, Real], Real]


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
