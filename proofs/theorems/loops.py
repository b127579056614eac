"""The loops of kernels, as plain reductions. The prover turns to these unasked."""

from collections.abc import Callable

from opsem.spec import (
    Bool,
    Expr,
    Int,
    Nat,
    Real,
    for_all,
    have,
    implies,
    induction,
    max_over,
    maximum,
    require,
    sum_over,
    theorem,
    use,
    where,
)
from opsem.spec.terms import ZERO

type Reals = Callable[[Int], Real]
type Integers = Callable[[Int], Int]
_FIRST = Expr(ZERO)
type Tiles = Callable[[Int, Int], Real]


def _accumulates(state: Reals, term: Reals, n: Nat) -> Bool:
    require(for_all(n, lambda t: state(t + 1) == state(t) + term(t)))
    return state(n) == state(_FIRST) + sum_over(n, term)


@theorem
def accumulation_is_sum(state: Reals, term: Reals, n: Nat) -> Bool:
    """A loop that accumulates is a sum."""
    return _accumulates(state, term, n)


@theorem
def integer_accumulation_is_sum(state: Integers, term: Integers, n: Nat) -> Bool:
    """The same of a counter or an offset."""
    return _accumulates(state, term, n)


@theorem
def rescaled_accumulation(state: Reals, scale: Reals, term: Reals, n: Nat) -> Bool:
    """A loop that brings its state to a new scale at each step is a sum over the last scale.

    With exp(m(t)) for the scale, m may be any sequence, so a running maximum needs no invariant.
    """
    require(for_all(n, lambda t: state(t + 1) * scale(t + 1) == state(t) * scale(t) + term(t)))
    require(scale(n) != 0)
    use(accumulation_is_sum(lambda t: state(t) * scale(t), term, n))
    have(state(n) * scale(n) == state(_FIRST) * scale(_FIRST) + sum_over(n, term))
    return state(n) == (state(_FIRST) * scale(_FIRST) + sum_over(n, term)) / scale(n)


@theorem
def running_maximum(state: Reals, first: Real, term: Reals, n: Nat) -> Bool:
    """A loop that keeps the largest so far is a maximum."""
    require(n >= 1)
    require(for_all(n, lambda t: state(t + 1) == maximum(where(t == 0, first, state(t)), term(t))))
    induction(n)
    use(implies(n >= 2, running_maximum(state, first, term, n - 1)))
    have(state(n) == maximum(where(n == 1, first, state(n - 1)), term(n - 1)))
    have(implies(n >= 2, max_over(n, term) == maximum(max_over(n - 1, term), term(n - 1))))
    have(term(_FIRST) <= max_over(n, term))
    return (state(n) == maximum(first, max_over(n, term))) & implies(
        first == term(_FIRST), state(n) == max_over(n, term)
    )


@theorem
def masked_sum(lane: Reals, term: Reals, size: Int, n: Nat) -> Bool:
    """A sum over one block, with the lanes past the end masked, is a plain sum."""
    require((n <= size) & for_all(size, lambda j: lane(j) == where(j < n, term(j), 0)))
    have(sum_over(size, lane) == sum_over(size, lambda j: where(j < n, term(j), 0)))
    have(sum_over(size, lambda j: where(j < n, term(j), 0)) == sum_over(n, term))
    return sum_over(size, lane) == sum_over(n, term)


@theorem
def blocked_sum(tile: Tiles, term: Reals, blocks: Nat, size: Nat) -> Bool:
    """A sum in blocks is a plain sum, whether it goes block by block or keeps a total for each lane."""
    require(for_all(blocks, lambda t: for_all(size, lambda j: tile(t, j) == term(t * size + j))))
    by_blocks = sum_over(blocks, lambda t: sum_over(size, lambda j: tile(t, j)))
    by_lanes = sum_over(size, lambda j: sum_over(blocks, lambda t: tile(t, j)))
    in_order = sum_over(blocks, lambda t: sum_over(size, lambda j: term(t * size + j)))
    have(
        for_all(blocks, lambda t: sum_over(size, lambda j: tile(t, j)) == sum_over(size, lambda j: term(t * size + j)))
    )
    have(by_blocks == in_order)
    have(in_order == sum_over(blocks * size, term))
    return (by_blocks == sum_over(blocks * size, term)) & (by_lanes == by_blocks)
