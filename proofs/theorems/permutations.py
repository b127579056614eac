"""Permutations of axes."""

from opsem.proofs.theorems.counting import numel_last, numel_remove
from opsem.spec import (
    Bool,
    Index,
    Nat,
    Shape,
    compose,
    exists,
    for_all,
    have,
    implies,
    induction,
    is_permutation,
    numel,
    remove,
    require,
    sequence,
    theorem,
    unfolding,
    use,
    where,
)
from opsem.spec.theorems import Lemma, trigger
from opsem.spec.theory.shapes import inverse


def _without_last(p: Index) -> Index:
    """A permutation of one number fewer: the last element is dropped, and the greater ones close the gap."""
    return sequence(p.len - 1, lambda k: where(p[k] < p[-1], p[k], p[k] - 1))


@theorem
def permutation_shrinks(p: Index) -> Bool:
    """Dropping the last element and closing the gap leaves a permutation."""
    require(is_permutation(p) & (p.len >= 1))
    return is_permutation(_without_last(p))


@theorem
def permutation_onto(p: Index, a: Nat) -> Bool:
    """The pigeonhole principle: a permutation lists every position."""
    require(is_permutation(p) & (a < p.len))
    induction(p.len)
    use(permutation_shrinks(p))
    use(implies(a != p[-1], permutation_onto(_without_last(p), where(a < p[-1], a, a - 1))))
    return exists(p.len, lambda k: p[k] == a)


@theorem
def inverse_finds(p: Index, a: Nat) -> Bool:
    """The inverse says where a permutation lists a number."""
    require(is_permutation(p) & (a < p.len))
    unfolding(inverse)
    use(permutation_onto(p, a))
    return (0 <= inverse(p)[a]) & (inverse(p)[a] < p.len) & (p[inverse(p)[a]] == a)


@Lemma
def inverse_undoes(p: Index) -> Bool:
    """A permutation and its inverse undo each other."""
    trigger(inverse(p))
    require(is_permutation(p))
    use(for_all(p.len, lambda a: inverse_finds(p, a)))
    q = inverse(p)
    return (0 <= q) & (q < p.len) & for_all(p.len, lambda k: (p[q[k]] == k) & (q[p[k]] == k))


@Lemma
def permutation_keeps_numel(s: Shape, p: Index) -> Bool:
    """A permutation keeps the rank and the element count."""
    trigger(numel(compose(s, p)))
    require(is_permutation(p) & (p.len == s.len))
    induction(s.len)
    use(numel_last(compose(s, p)), permutation_shrinks(p))
    use(implies(s.len >= 1, numel_remove(s, p[-1]) & permutation_keeps_numel(remove(s, p[-1]), _without_last(p))))
    have(implies(s.len >= 1, compose(s, p)[:-1] == compose(remove(s, p[-1]), _without_last(p))))
    return (compose(s, p).len == s.len) & (numel(compose(s, p)) == numel(s))
