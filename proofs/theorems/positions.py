"""Row-major positions, and the indices that they stand for."""

from collections.abc import Callable

from opsem.proofs.theorems.arithmetic import remainder_digits
from opsem.proofs.theorems.counting import inner_numel, numel_append, numel_cut, numel_last, require_cut
from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Real,
    Shape,
    flatten,
    for_all,
    have,
    implies,
    induction,
    join,
    numel,
    require,
    sum_over,
    theorem,
    unflatten,
    unfolding,
    use,
)
from opsem.spec.theorems import Lemma, trigger
from opsem.spec.theory.shapes import inner


def is_in(i: Index, s: Shape) -> Bool:
    return (i.len == s.len) & (0 <= i) & (i < s)


@theorem
def inner_append(a: Shape, b: Shape, k: Nat) -> Bool:
    """The strides of appended shapes."""
    use(inner_numel(join(a, b), k), inner_numel(a, k), implies(k < a.len, numel_append(a[k + 1 :], b)))
    use(inner_numel(join(a, b), a.len + k), inner_numel(b, k))
    have(implies(k < a.len, inner(join(a, b), k) == inner(a, k) * numel(b)))
    return implies(k < a.len, inner(join(a, b), k) == inner(a, k) * numel(b)) & (
        inner(join(a, b), a.len + k) == inner(b, k)
    )


@theorem
def flatten_append(a: Shape, b: Shape, i: Index, j: Index) -> Bool:
    """The position in appended shapes, from the position in each."""
    require((i.len == a.len) & (j.len == b.len))
    unfolding(flatten)
    use(for_all(Nat, lambda k: inner_append(a, b, k)))
    return flatten(join(a, b), join(i, j)) == flatten(a, i) * numel(b) + flatten(b, j)


@theorem
def flatten_empty(s: Shape, i: Index) -> Bool:
    """A scalar has one position."""
    require((s.len == 0) & (i.len == 0))
    return (flatten(s, i) == 0) & (numel(s) == 1)


@theorem
def flatten_first(s: Shape, i: Index) -> Bool:
    """The position, one axis at a time from the front."""
    require((i.len == s.len) & (s.len >= 1))
    use(flatten_append([s[0]], s[1:], [i[0]], i[1:]), numel_append([s[0]], s[1:]))
    return (flatten(s, i) == i[0] * numel(s[1:]) + flatten(s[1:], i[1:])) & (numel(s) == s[0] * numel(s[1:]))


@theorem
def flatten_last(s: Shape, i: Index) -> Bool:
    """The position, one axis at a time from the back."""
    require((i.len == s.len) & (s.len >= 1))
    use(flatten_append(s[:-1], [s[-1]], i[:-1], [i[-1]]), numel_last(s))
    return (flatten(s, i) == flatten(s[:-1], i[:-1]) * s[-1] + i[-1]) & (numel(s) == numel(s[:-1]) * s[-1])


@Lemma
def flatten_inside(s: Shape, i: Index) -> Bool:
    """An index in a shape has a position below the element count."""
    trigger(flatten(s, i))
    require(is_in(i, s))
    induction(s.len)
    use(flatten_empty(s, i), flatten_first(s, i), implies(s.len >= 1, flatten_inside(s[1:], i[1:])))
    return (0 <= flatten(s, i)) & (flatten(s, i) < numel(s))


@Lemma
def unflatten_inside(s: Shape, j: Int) -> Bool:
    """Every position stands for an index in the shape."""
    trigger(unflatten(s, j))
    require(s >= 1)
    unfolding(unflatten)
    return is_in(unflatten(s, j), s)


@theorem
def unflatten_first(s: Shape, j: Int) -> Bool:
    """The index, one axis at a time from the front."""
    require((s >= 1) & (s.len >= 1))
    unfolding(unflatten)
    use(inner_numel(s, 0), for_all(Nat, lambda k: inner_append([s[0]], s[1:], k)))
    have(for_all(s.len - 1, lambda k: inner(s, k + 1) == inner(s[1:], k)))
    return (unflatten(s, j)[0] == j // numel(s[1:]) % s[0]) & (unflatten(s, j)[1:] == unflatten(s[1:], j))


@theorem
def flatten_unflatten_wraps(s: Shape, j: Int) -> Bool:
    """Positions past the last start again from the first."""
    require(s >= 1)
    induction(s.len)
    i = unflatten(s, j)
    use(flatten_empty(s, i), flatten_first(s, i), unflatten_first(s, j))
    use(implies(s.len >= 1, flatten_unflatten_wraps(s[1:], j) & remainder_digits(j, numel(s[1:]), s[0])))
    have(implies(s.len >= 1, flatten(s[1:], i[1:]) == j % numel(s[1:])))
    return flatten(s, i) == j % numel(s)


@Lemma
def flatten_unflatten(s: Shape, j: Int) -> Bool:
    """Flattening undoes unflattening."""
    trigger(unflatten(s, j))
    require((0 <= j) & (j < numel(s)))
    use(flatten_unflatten_wraps(s, j))
    return flatten(s, unflatten(s, j)) == j


@Lemma
def flatten_injective(s: Shape, i: Index, t: Shape, j: Index) -> Bool:
    """Different indices have different positions."""
    trigger(flatten(s, i), flatten(t, j))
    require((s == t) & is_in(i, s) & is_in(j, t))
    require(flatten(s, i) == flatten(t, j))
    induction(s.len)
    use(flatten_first(s, i), flatten_first(s, j), implies(s.len >= 1, flatten_injective(s[1:], i[1:], s[1:], j[1:])))
    have(implies(s.len >= 1, (i[0] == j[0]) & (flatten(s[1:], i[1:]) == flatten(s[1:], j[1:]))))
    return i == j


@theorem
def unflatten_flatten(s: Shape, i: Index) -> Bool:
    """Unflattening undoes flattening."""
    require(is_in(i, s))
    return unflatten(s, flatten(s, i)) == i


@theorem
def flatten_cut(s: Shape, i: Index, a: Index, b: Index) -> Bool:
    """The position in a shape that is cut in two."""
    require_cut(s, a, b)
    require(i.len == s.len)
    use(flatten_append(a, b, i[: a.len], i[a.len :]))
    return flatten(s, i) == flatten(a, i[: a.len]) * numel(b) + flatten(b, i[a.len :])


@theorem
def unflatten_cut(s: Shape, j: Nat, a: Index, b: Index) -> Bool:
    """The index in a shape that is cut in two."""
    require_cut(s, a, b)
    require(j < numel(s))
    i, n = unflatten(s, j), a.len
    have(is_in(i, s) & (flatten(s, i) == j))
    have(is_in(i[:n], a) & is_in(i[n:], b))
    high, low = flatten(a, i[:n]), flatten(b, i[n:])
    have((0 <= low) & (low < numel(b)))
    use(flatten_cut(s, i, a, b), unflatten_flatten(a, i[:n]), unflatten_flatten(b, i[n:]))
    have((j // numel(b) == high) & (j % numel(b) == low))
    have(j // numel(b) < numel(a))
    parts = (i[:n] == unflatten(a, j // numel(b))) & (i[n:] == unflatten(b, j % numel(b)))
    return (0 <= j // numel(b)) & (j // numel(b) < numel(a)) & parts


def _require_regrouped(s: Shape, t: Shape, at: Nat, a: Index, b: Index) -> None:
    """s has the axes a where t has the axes b, and they agree elsewhere."""
    require((a >= 0) & (b >= 0) & (at + a.len <= s.len) & (at + b.len <= t.len) & (s[:at] == t[:at]))
    require((s[at : at + a.len] == a) & (t[at : at + b.len] == b) & (s[at + a.len :] == t[at + b.len :]))
    require(numel(a) == numel(b))


@theorem
def numel_between(s: Shape, at: Nat, a: Shape) -> Bool:
    """The element count from three stretches of axes."""
    require((at + a.len <= s.len) & (s[at : at + a.len] == a))
    use(numel_cut(s, s[:at], s[at:]), numel_cut(s[at:], a, s[at + a.len :]))
    return numel(s) == numel(s[:at]) * numel(a) * numel(s[at + a.len :])


@theorem
def flatten_between(s: Shape, i: Index, at: Nat, a: Shape) -> Bool:
    """The position from three stretches of axes."""
    require((i.len == s.len) & (at + a.len <= s.len) & (s[at : at + a.len] == a))
    end = at + a.len
    before, middle, after = flatten(s[:at], i[:at]), flatten(a, i[at:end]), flatten(s[end:], i[end:])
    use(flatten_cut(s, i, s[:at], s[at:]), flatten_cut(s[at:], i[at:], a, s[end:]), numel_cut(s[at:], a, s[end:]))
    have(flatten(s[at:], i[at:]) == middle * numel(s[end:]) + after)
    return flatten(s, i) == (before * numel(a) + middle) * numel(s[end:]) + after


@theorem
def numel_regrouped(s: Shape, t: Shape, at: Nat, a: Index, b: Index) -> Bool:
    """Regrouping some axes keeps the element count."""
    _require_regrouped(s, t, at, a, b)
    use(numel_between(s, at, a), numel_between(t, at, b))
    have((numel(s[:at]) == numel(t[:at])) & (numel(s[at + a.len :]) == numel(t[at + b.len :])))
    return numel(s) == numel(t)


@theorem
def unflatten_regrouped(s: Shape, t: Shape, at: Nat, a: Index, b: Index, i: Index, j: Index) -> Bool:
    """A reshape that regroups some axes leaves the coordinates of the others alone."""
    _require_regrouped(s, t, at, a, b)
    end, other_end = at + a.len, at + b.len
    require(is_in(i, t) & is_in(j, s) & (j[:at] == i[:at]) & (j[end:] == i[other_end:]))
    require(flatten(a, j[at:end]) == flatten(b, i[at:other_end]))
    have((flatten(s[:at], j[:at]) == flatten(t[:at], i[:at])) & (numel(s[end:]) == numel(t[other_end:])))
    have(flatten(s[end:], j[end:]) == flatten(t[other_end:], i[other_end:]))
    use(flatten_between(s, j, at, a), flatten_between(t, i, at, b))
    have(flatten(s, j) == flatten(t, i))
    use(unflatten_flatten(s, j))
    return unflatten(s, flatten(t, i)) == j


@theorem
def sum_flat(s: Shape, f: Callable[[Index], Real]) -> Bool:
    """A sum over a shape is the sum over its positions."""
    return sum_over(s, f) == sum_over(numel(s), lambda j: f(unflatten(s, j)))
