"""Names for the structure of an integer tensor. In `requires=`, one replaces what was guessed for that tensor."""

from typing import Any

from opsem.spec import Expr, for_all, require, sum_over


def label_of(x: Expr) -> str:
    return f"the structure of {x}"


def stated(x: Expr, claim: Expr) -> Expr:
    require(claim, label_of(x))
    return claim


def integers(x: Expr, least: Any, most: Any) -> Expr:
    """Any from `least` to `most`, both included."""
    return stated(x, (least <= x) & (x <= most))


def lengths(x: Expr, most: Any, least: Any = 0) -> Expr:
    """How much of each sequence is in use."""
    return integers(x, least, most)


def offsets(x: Expr, total: Any, empty: bool = True, first: bool = True, last: bool = True) -> Expr:
    """Where sequences that are packed end to end start and stop, as `cu_seqlens`: from 0 up to `total`.

    Without `first` the 0 is left out, and without `last` the total. Without `empty`, each sequence has an element.
    """
    n, gap = x.shape[0], int(not empty)
    claim = (x.rank == 1) & (n >= 1) & (gap * (not first) <= x) & (x <= total - gap * (not last))
    claim &= for_all(n - 1, lambda k: x[[k]] <= x[[k + 1]] if empty else x[[k]] < x[[k + 1]])
    if first:
        claim &= x[[0]] <= 0
    return stated(x, claim & (x[[n - 1]] >= total) if last else claim)


def counts(x: Expr, total: Any, empty: bool = True) -> Expr:
    """The sizes of groups that are packed end to end, such as the tokens of each expert."""
    return stated(x, (x.rank == 1) & (x >= int(not empty)) & (sum_over(x.shape[0], lambda k: x[[k]]) == total))


def indices(x: Expr, size: Any, sentinel: int | None = None) -> Expr:
    """Positions on an axis of this size, which may repeat. The sentinel stands for none."""

    def is_valid(i: Expr) -> Expr:
        is_inside: Expr = (x[i] >= 0) & (x[i] < size)
        claim: Expr = is_inside if sentinel is None else (x[i] == sentinel) | is_inside
        return claim

    return stated(x, for_all(x.shape, is_valid))


def block_table(x: Expr, pages: Any) -> Expr:
    """The pages of each sequence. Sequences may share them."""
    return indices(x, pages)


def _differ(a: Expr, b: Expr, is_same_place: Expr, sentinel: int | None) -> Expr:
    claim: Expr = is_same_place | (a != b) if sentinel is None else is_same_place | (a == sentinel) | (a != b)
    return claim


def slots(x: Expr, size: Any, sentinel: int | None = None) -> Expr:
    """Indices of which no two are equal, as for the places that are written to."""
    distinct = for_all(x.shape, lambda i: for_all(x.shape, lambda j: _differ(x[i], x[j], i == j, sentinel)))
    return indices(x, size, sentinel) & stated(x, distinct)


def expert_ids(x: Expr, experts: Any, sentinel: int | None = None) -> Expr:
    """A matrix of indices in which no row has one twice, as `topk` gives them."""

    def is_first(i: Expr) -> Expr:
        return for_all(x.shape[1], lambda k: _differ(x[i], x[[i[0], k]], i[1] == k, sentinel))

    return indices(x, experts, sentinel) & stated(x, (x.rank == 2) & for_all(x.shape, is_first))
