"""Element counts and strides."""

from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Shape,
    have,
    implies,
    induction,
    join,
    numel,
    remove,
    require,
    setd,
    theorem,
    unfolding,
    use,
    where,
)
from opsem.spec.theorems import Lemma, trigger
from opsem.spec.theory.shapes import at1, inner, ones_then, pad


@theorem
def numel_last(s: Shape) -> Bool:
    """The element count, one axis at a time from the back."""
    unfolding(numel)
    return numel(s) == where(s.len == 0, 1, numel(s[:-1]) * s[-1])


@Lemma
def numel_sign(s: Shape) -> Bool:
    """A shape has elements exactly if no size is 0, and one element if every size is 1."""
    trigger(numel(s))
    induction(s.len)
    use(numel_last(s), implies(s.len >= 1, numel_sign(s[:-1])))
    return (numel(s) >= 0) & ((numel(s) >= 1) == (s >= 1)) & implies(s == 1, numel(s) == 1)


@Lemma
def numel_append(a: Shape, b: Shape) -> Bool:
    """Element counts multiply when shapes are appended."""
    trigger(numel(join(a, b)))
    induction(b.len)
    use(numel_last(join(a, b)), numel_last(b), implies(b.len >= 1, numel_append(a, b[:-1])))
    return numel(join(a, b)) == numel(a) * numel(b)


def require_cut(s: Shape, a: Index, b: Index) -> None:
    require((a.len <= s.len) & (s[: a.len] == a) & (s[a.len :] == b), "s is a and then b")


@theorem
def numel_cut(s: Shape, a: Index, b: Index) -> Bool:
    """The same, for a shape that is cut in two."""
    require_cut(s, a, b)
    use(numel_append(a, b))
    return numel(s) == numel(a) * numel(b)


@theorem
def numel_around(s: Shape, k: Nat) -> Bool:
    """The sizes before an axis, its own, and those after it."""
    require(k < s.len)
    use(numel_append(s[: k + 1], s[k + 1 :]), numel_last(s[: k + 1]))
    return numel(s) == numel(s[:k]) * s[k] * numel(s[k + 1 :])


@Lemma
def numel_remove(s: Shape, k: Nat) -> Bool:
    """Any one axis can be factored out of the element count."""
    trigger(numel(remove(s, k)))
    use(implies(k < s.len, numel_around(s, k) & numel_append(s[:k], s[k + 1 :])))
    return numel(s) == at1(s, k) * numel(remove(s, k))


@Lemma
def numel_pad(s: Shape, r: Nat) -> Bool:
    """Ones in front keep the element count."""
    trigger(numel(pad(s, r)))
    use(implies(s.len <= r, numel_append(ones_then(r - s.len, []), s)))
    return numel(pad(s, r)) == numel(s)


@theorem
def setd_own_axis(s: Index, k: Nat, v: Int, other: Nat) -> Bool:
    """setd changes its own axis, and nothing else."""
    require(other < s.len)
    return (setd(s, k, v).len == s.len) & (setd(s, k, v)[other] == where(other == k, v, s[other]))


@theorem
def numel_join(s: Shape, k: Nat, n: Nat) -> Bool:
    """Element counts add when tensors are joined along an axis."""
    require(k < s.len)
    use(numel_remove(s, k), numel_remove(setd(s, k, n), k), numel_remove(setd(s, k, s[k] + n), k))
    return numel(setd(s, k, s[k] + n)) == numel(s) + numel(setd(s, k, n))


@Lemma
def numel_mul(s: Shape, r: Shape) -> Bool:
    """Element counts multiply when sizes do."""
    trigger(numel(s * r))
    require(s.len == r.len)
    induction(s.len)
    use(numel_last(s), numel_last(r), numel_last(s * r), implies(s.len >= 1, numel_mul(s[:-1], r[:-1])))
    have(implies(s.len >= 1, numel((s * r)[:-1]) == numel(s[:-1]) * numel(r[:-1])))
    return numel(s * r) == numel(s) * numel(r)


@theorem
def numel_pair(r: Nat, c: Nat) -> Bool:
    """A matrix has rows times columns elements."""
    return numel([r, c]) == r * c


@theorem
def inner_numel(s: Shape, k: Nat) -> Bool:
    """A stride counts the elements of the axes after its own."""
    unfolding(inner, numel)
    return inner(s, k) == where(k < s.len, numel(s[k + 1 :]), 1)


@Lemma
def inner_sign(s: Shape, k: Nat) -> Bool:
    """The strides of a shape that has elements are positive."""
    trigger(inner(s, k))
    use(inner_numel(s, k))
    return (inner(s, k) >= 0) & implies(s >= 1, inner(s, k) >= 1)


@Lemma
def inner_step(s: Shape, k: Nat) -> Bool:
    """Each stride is the next size times the next stride."""
    trigger(inner(s, k), inner(s, k + 1))
    use(inner_numel(s, k), inner_numel(s, k + 1), implies(k + 1 < s.len, numel_around(s[k + 1 :], 0)))
    return inner(s, k) == at1(s, k + 1) * inner(s, k + 1)


@theorem
def inner_bound(s: Shape, k: Nat) -> Bool:
    """A stride times its size is at most the element count."""
    require((s >= 1) & (k < s.len))
    use(inner_numel(s, k), numel_around(s, k))
    have(numel(s[:k]) >= 1)
    return (inner(s, k) <= inner(s, k) * s[k]) & (inner(s, k) * s[k] <= numel(s))
