"""Index maps: from a position in one flat buffer to a position in another.

An axis is a size and a stride. A map is a base, the sizes and the strides, so `imap(*bmap(a, o), j)` applies one.
"""

from opsem.spec.definitions import definition
from opsem.spec.parameters import Index, Int, Nat, Shape
from opsem.spec.primitives import require, sequence, sum_over, where
from opsem.spec.theory.broadcasting import stretches
from opsem.spec.theory.shapes import at1, inner, unflatten

type Axes = tuple[Shape, Index]
type IMap = tuple[Int, Shape, Index]


@definition
def strided(base: Int, sizes: Shape, strides: Index) -> IMap:
    """The map with this base and these axes."""
    require(strides.len == sizes.len, "one stride for each size")
    return base, sizes, strides


@definition
def imap(base: Int, sizes: Shape, strides: Index, j: Nat) -> Int:
    """The base plus, for each axis, the coordinate of flat position j times the stride.

    Example:
        imap(base=5, sizes=[2, 3], strides=[4, 1], j=5)
    """
    require(strides.len == sizes.len, "one stride for each size")
    i = unflatten(sizes, j)
    return base + sum_over(sizes.len, lambda k: i[k] * strides[k])


@definition
def stride_of(a: Shape, k: Nat) -> Int:
    """The row-major stride of axis k, and 0 if its size is 1."""
    return where(at1(a, k) == 1, 0, inner(a, k))


@definition
def axes(a: Shape, o: Shape) -> Axes:
    """The axes that read shape a at every position of o."""
    require(stretches(a, o), "a broadcasts to o")
    lead = o.len - a.len
    return o, sequence(o.len, lambda k: where(k < lead, 0, stride_of(a, k - lead)))


@definition
def bmap(a: Shape, o: Shape) -> IMap:
    """The map of a broadcast from a to o.

    Example:
        bmap(a=[3, 1], o=[3, 4])
    """
    base, sizes, strides = strided(0, *axes(a, o))
    return base, sizes, strides


@definition
def drop_map(s: Shape, k: Nat, j: Nat) -> Int:
    """Flat position j of shape s, with axis k taken out.

    Example:
        drop_map(s=[2, 3, 4], k=1, j=14)
    """
    require(s >= 1, "the shape is not empty")
    return j // (inner(s, k) * at1(s, k)) * inner(s, k) + j % inner(s, k)


@definition
def win_axes(o: Shape, st: Shape) -> Axes:
    """The axes of a box of shape o in a row-major tensor of shape st."""
    require(o.len == st.len, "the box has the tensor's axes")
    return o, sequence(st.len, lambda k: inner(st, k))


@definition
def window(o: Shape, st: Shape, base: Nat) -> IMap:
    """The map of a box of shape o that begins at flat position `base` of a tensor of shape st.

    Example:
        window(o=[2, 3], st=[3, 4], base=5)
    """
    start, sizes, strides = strided(base, *win_axes(o, st))
    return start, sizes, strides
