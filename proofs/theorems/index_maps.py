"""Each index map gives the position of the index that it stands for, and so stays inside its tensor."""

from opsem.proofs.theorems.arithmetic import prefix_sum_bound
from opsem.proofs.theorems.counting import inner_bound, inner_numel
from opsem.proofs.theorems.positions import flatten_append, flatten_last, is_in
from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Shape,
    flatten,
    have,
    implies,
    join,
    numel,
    remove,
    require,
    stretches,
    sum_over,
    theorem,
    unflatten,
    unfolding,
    use,
)
from opsem.spec.theory.broadcasting import bc_index
from opsem.spec.theory.index_maps import bmap, drop_map, imap, window
from opsem.spec.theory.shapes import inner


def require_window(size: Shape, shape: Shape, start: Shape) -> None:
    require((size.len == shape.len) & (start.len == shape.len) & (start + size <= shape), "the window lies inside")


def window_at(size: Shape, shape: Shape, start: Shape, j: Int) -> Int:
    return imap(*window(size, shape, flatten(shape, start)), j)


@theorem
def bmap_position(a: Shape, o: Shape, j: Nat) -> Bool:
    """bmap gives the position of the index that a broadcast reads."""
    require(stretches(a, o) & (j < numel(o)))
    unfolding(flatten)
    return imap(*bmap(a, o), j) == flatten(a, bc_index(a, unflatten(o, j)))


@theorem
def bmap_inside(a: Shape, o: Shape, j: Nat) -> Bool:
    """bmap stays inside the tensor that it reads."""
    require(stretches(a, o) & (j < numel(o)))
    use(bmap_position(a, o, j))
    have(is_in(bc_index(a, unflatten(o, j)), a))
    return (0 <= imap(*bmap(a, o), j)) & (imap(*bmap(a, o), j) < numel(a))


@theorem
def bmap_self(s: Shape, j: Nat) -> Bool:
    """Broadcasting a shape to itself moves nothing."""
    require(j < numel(s))
    use(bmap_position(s, s, j))
    have(bc_index(s, unflatten(s, j)) == unflatten(s, j))
    return imap(*bmap(s, s), j) == j


@theorem
def window_position(size: Shape, shape: Shape, start: Shape, j: Nat) -> Bool:
    """A window's map gives the position of start + i."""
    require_window(size, shape, start)
    require(j < numel(size))
    unfolding(flatten)
    have(is_in(start, shape))
    return window_at(size, shape, start, j) == flatten(shape, start + unflatten(size, j))


@theorem
def window_inside(size: Shape, shape: Shape, start: Shape, j: Nat) -> Bool:
    """A window's map stays inside the tensor."""
    require_window(size, shape, start)
    require(j < numel(size))
    use(window_position(size, shape, start, j))
    have(is_in(start, shape) & is_in(start + unflatten(size, j), shape))
    return (0 <= window_at(size, shape, start, j)) & (window_at(size, shape, start, j) < numel(shape))


@theorem
def window_injective(size: Shape, shape: Shape, start: Shape, j: Nat, k: Nat) -> Bool:
    """A window reaches no cell twice, so writes through it never conflict."""
    require_window(size, shape, start)
    require((j < numel(size)) & (k < numel(size)) & (j != k))
    use(window_position(size, shape, start, j), window_position(size, shape, start, k))
    have(is_in(start, shape) & is_in(start + unflatten(size, j), shape) & is_in(start + unflatten(size, k), shape))
    have(unflatten(size, j) != unflatten(size, k))
    return window_at(size, shape, start, j) != window_at(size, shape, start, k)


@theorem
def flatten_around(s: Shape, i: Index, k: Nat) -> Bool:
    """The position from the axes before k, axis k, and those after it; and the same without axis k."""
    require((i.len == s.len) & (k < s.len))
    before, size, after = flatten(s[:k], i[:k]), numel(s[k + 1 :]), flatten(s[k + 1 :], i[k + 1 :])
    use(flatten_append(s[: k + 1], s[k + 1 :], i[: k + 1], i[k + 1 :]), flatten_last(s[: k + 1], i[: k + 1]))
    have(flatten(s[: k + 1], i[: k + 1]) == before * s[k] + i[k])
    have(flatten(s, i) == flatten(s[: k + 1], i[: k + 1]) * size + after)
    use(flatten_append(s[:k], s[k + 1 :], i[:k], i[k + 1 :]))
    whole = flatten(s, i) == (before * s[k] + i[k]) * size + after
    return whole & (flatten(remove(s, k), remove(i, k)) == before * size + after)


@theorem
def drop_digit(high: Int, middle: Nat, low: Nat, size: Nat, stride: Nat) -> Bool:
    """Taking the middle digit out of a number."""
    require((middle < size) & (low < stride))
    j = (high * size + middle) * stride + low
    have(middle * stride + low < size * stride)
    return (j // (stride * size) == high) & (j % stride == low)


@theorem
def drop_map_position(s: Shape, k: Nat, j: Nat) -> Bool:
    """drop_map gives the position of the index without axis k."""
    require((k < s.len) & (j < numel(s)))
    i = unflatten(s, j)
    before, size, after = flatten(s[:k], i[:k]), numel(s[k + 1 :]), flatten(s[k + 1 :], i[k + 1 :])
    have(is_in(i, s) & (flatten(s, i) == j))
    have((0 <= after) & (after < size) & (0 <= i[k]) & (i[k] < s[k]))
    use(flatten_around(s, i, k), drop_digit(before, i[k], after, s[k], size), inner_numel(s, k))
    return drop_map(s, k, j) == flatten(remove(s, k), remove(i, k))


@theorem
def drop_map_inside(s: Shape, k: Nat, j: Nat) -> Bool:
    """drop_map stays inside the tensor without axis k."""
    require((k < s.len) & (j < numel(s)))
    use(drop_map_position(s, k, j))
    have(is_in(remove(unflatten(s, j), k), remove(s, k)))
    return (0 <= drop_map(s, k, j)) & (drop_map(s, k, j) < numel(remove(s, k)))


@theorem
def imap_intermediates(base: Nat, sizes: Shape, strides: Shape, j: Nat, k: Nat) -> Bool:
    """On the way to imap(j), nothing exceeds either imap(j) or the element count of the sizes."""
    require((strides.len == sizes.len) & (j < numel(sizes)) & (k < sizes.len))
    i, result = unflatten(sizes, j), imap(base, sizes, strides, j)
    have(is_in(i, sizes))
    use(inner_bound(sizes, k), prefix_sum_bound(i * strides, k))
    divisions = (inner(sizes, k) <= numel(sizes)) & (sizes[k] <= numel(sizes)) & (j // inner(sizes, k) <= j)
    so_far = base + sum_over(k, lambda m: i[m] * strides[m])
    return divisions & (0 <= i[k] * strides[k]) & (0 <= so_far) & (so_far + i[k] * strides[k] <= result)


def _fits(m: tuple[Int, Shape, Index], j: Int, k: Int, source: Int) -> Bool:
    """That each value which imap meets on axis k lies between 0 and one of the two element counts."""
    base, sizes, strides = m
    i = unflatten(sizes, j)
    so_far = base + sum_over(k, lambda axis: i[axis] * strides[axis])
    counted = [inner(sizes, k), sizes[k], j // inner(sizes, k), i[k]]
    placed = [strides[k], i[k] * strides[k], so_far, so_far + i[k] * strides[k]]
    return (0 <= join(*counted)) & (join(*counted) <= numel(sizes)) & (0 <= join(*placed)) & (join(*placed) <= source)


@theorem
def bmap_fits(a: Shape, o: Shape, j: Nat, k: Nat) -> Bool:
    """No intermediate of a broadcast's map exceeds the element counts, so 32 bits do where those fit."""
    require(stretches(a, o) & (j < numel(o)) & (k < o.len))
    base, sizes, strides = bmap(a, o)
    have((a >= 1) & (strides >= 0) & is_in(unflatten(o, j), o))
    use(bmap_inside(a, o, j), imap_intermediates(base, sizes, strides, j, k))
    use(implies(k >= o.len - a.len, inner_bound(a, k - (o.len - a.len))))
    return _fits((base, sizes, strides), j, k, numel(a))


@theorem
def window_fits(size: Shape, shape: Shape, start: Shape, j: Nat, k: Nat) -> Bool:
    """The same for a window's map."""
    require_window(size, shape, start)
    require((j < numel(size)) & (k < size.len))
    have(is_in(start, shape) & is_in(unflatten(size, j), size))
    base, sizes, strides = window(size, shape, flatten(shape, start))
    have((shape >= 1) & (strides >= 0) & (base >= 0))
    use(window_inside(size, shape, start, j), imap_intermediates(base, sizes, strides, j, k), inner_bound(shape, k))
    return _fits((base, sizes, strides), j, k, numel(shape))
