"""Segments and the stable order of keys. With these lemmas, sizes that depend on data need no hints."""

from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Shape,
    count,
    for_all,
    have,
    implies,
    induction,
    nth,
    occurrences,
    offset,
    require,
    segment_of,
    sequence,
    theorem,
    unfolding,
    use,
    where,
)
from opsem.spec.theorems import Lemma, trigger
from opsem.spec.theory.segments import sequence_at


@theorem
def count_sorted(values: Index, n: Nat, q: Int) -> Bool:
    """In a sorted sequence, the elements that are at most q come first."""
    require(n <= values.len)
    require(for_all(values.len - 1, lambda k: values[k] <= values[k + 1]), "the values are sorted")
    induction(n)
    use(implies(n >= 1, count_sorted(values, n - 1, q)))
    c = count(n, lambda k: values[k] <= q)
    ends = implies(c >= 1, values[c - 1] <= q) & implies(c < n, (q < values[c]) & (q < values[n - 1]))
    return (0 <= c) & (c <= n) & ends


@theorem
def offset_step(lengths: Index, s: Nat) -> Bool:
    """Each segment starts where the one before it ends."""
    require(s <= lengths.len)
    unfolding(offset)
    return offset(lengths, s) == where(s == 0, 0, offset(lengths, s - 1) + lengths[s - 1])


@theorem
def offset_equal(lengths: Index, s: Nat, length: Int) -> Bool:
    """Segments of one length start at its multiples."""
    require(s <= lengths.len)
    require(for_all(s, lambda t: lengths[t] == length))
    induction(s)
    use(offset_step(lengths, s), implies(s >= 1, offset_equal(lengths, s - 1, length)))
    return offset(lengths, s) == s * length


def _ends_by(lengths: Index, a: Int, b: Int) -> Bool:
    end = offset(lengths, a) + lengths[a]
    return implies(a < b, (offset(lengths, a) <= end) & (end <= offset(lengths, b))) & implies(
        a + 1 == b, end == offset(lengths, b)
    )


@theorem
def offset_before(lengths: Shape, a: Nat, b: Nat) -> Bool:
    """A segment ends by the start of each later one."""
    require((a <= lengths.len) & (b <= lengths.len))
    induction(b)
    use(offset_step(lengths, b), implies(b >= 1, offset_before(lengths, a, b - 1)))
    return _ends_by(lengths, a, b)


@Lemma
def offset_order(lengths: Shape, a: Nat, b: Nat) -> Bool:
    """Segments do not overlap."""
    trigger(offset(lengths, a), offset(lengths, b))
    require((a <= lengths.len) & (b <= lengths.len))
    use(offset_before(lengths, a, b), offset_before(lengths, b, a))
    return _ends_by(lengths, a, b) & _ends_by(lengths, b, a)


@Lemma
def offset_bounds(lengths: Shape, s: Nat) -> Bool:
    """Each segment lies between 0 and the sum of all lengths."""
    trigger(offset(lengths, s))
    require(s <= lengths.len)
    use(offset_step(lengths, 0), offset_before(lengths, 0, s), offset_before(lengths, s, lengths.len))
    return (offset(lengths, s) >= 0) & implies(s == 0, offset(lengths, s) == 0) & _ends_by(lengths, s, lengths.len)


@Lemma
def segment_of_holds(lengths: Shape, q: Nat) -> Bool:
    """A position lies in the segment that segment_of gives."""
    trigger(segment_of(lengths, q))
    require(q < offset(lengths, lengths.len))
    unfolding(segment_of)
    use(count_sorted(sequence(lengths.len, lambda s: offset(lengths, s + 1)), lengths.len, q))
    s = segment_of(lengths, q)
    have((0 <= s) & (s < lengths.len))
    return (0 <= s) & (s < lengths.len) & (offset(lengths, s) <= q) & (q < offset(lengths, s) + lengths[s])


@Lemma
def sequence_at_holds(starts: Index, q: Int) -> Bool:
    """A position lies in the segment that sequence_at gives."""
    trigger(sequence_at(starts, q))
    require(for_all(starts.len - 1, lambda s: starts[s] <= starts[s + 1]))
    require((starts.len >= 1) & (starts[0] <= q) & (q < starts[starts.len - 1]))
    unfolding(sequence_at)
    use(count_sorted(starts, starts.len, q))
    s = sequence_at(starts, q)
    have((0 <= s) & (s + 1 < starts.len))
    return (0 <= s) & (s + 1 < starts.len) & (starts[s] <= q) & (q < starts[s + 1])


@theorem
def occurrences_step(keys: Index, key: Int, m: Nat) -> Bool:
    """One key more."""
    require(m <= keys.len)
    unfolding(occurrences)
    return occurrences(keys, key, m) == where(
        m == 0, 0, occurrences(keys, key, m - 1) + where(keys[m - 1] == key, 1, 0)
    )


def _grows(keys: Index, key: Int, a: Int, b: Int) -> Bool:
    gain, own = occurrences(keys, key, b) - occurrences(keys, key, a), where(keys[a] == key, 1, 0)
    return implies(a < b, (own <= gain) & (gain <= own + b - a - 1))


@theorem
def occurrences_before(keys: Index, key: Int, a: Nat, b: Nat) -> Bool:
    """The count of a key grows at each of its occurrences, and never by more than 1."""
    require((a <= keys.len) & (b <= keys.len))
    induction(b)
    use(occurrences_step(keys, key, b), implies(b >= 1, occurrences_before(keys, key, a, b - 1)))
    return _grows(keys, key, a, b)


@Lemma
def occurrences_order(keys: Index, key: Int, same: Int, a: Nat, b: Nat) -> Bool:
    """Of two occurrences of a key, the later has more before it."""
    trigger(occurrences(keys, key, a), occurrences(keys, same, b))
    require((key == same) & (a <= keys.len) & (b <= keys.len))
    use(occurrences_before(keys, key, a, b), occurrences_before(keys, key, b, a))
    return _grows(keys, key, a, b) & _grows(keys, same, b, a)


@Lemma
def occurrences_bounds(keys: Index, key: Int, m: Nat) -> Bool:
    """A count of the first m keys lies between 0 and m, and is below the whole count if the next key is this one."""
    trigger(occurrences(keys, key, m))
    require(m <= keys.len)
    use(occurrences_step(keys, key, 0), occurrences_before(keys, key, 0, m), occurrences_before(keys, key, m, keys.len))
    return (0 <= occurrences(keys, key, m)) & (occurrences(keys, key, m) <= m) & _grows(keys, key, m, keys.len)


@Lemma
def nth_occurs(keys: Index, key: Int, p: Nat) -> Bool:
    """At the position that nth gives, the key occurs, with p occurrences before it."""
    trigger(nth(keys, key, p))
    require(p < occurrences(keys, key, keys.len))
    unfolding(nth)
    use(count_sorted(sequence(keys.len, lambda k: occurrences(keys, key, k + 1)), keys.len, p))
    k = nth(keys, key, p)
    have((0 <= k) & (k < keys.len))
    return (0 <= k) & (k < keys.len) & (keys[k] == key) & (occurrences(keys, key, k) == p)
