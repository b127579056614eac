"""Broadcasting: shapes are aligned from the right, and a size-1 or missing axis repeats."""

from collections.abc import Callable

from opsem.spec.definitions import definition
from opsem.spec.parameters import Bool, Index, Nat, Real, Shape, Tensor
from opsem.spec.primitives import for_all, maximum, require, sequence, tensor, where
from opsem.spec.theory.shapes import ones_then, pad


@definition
def bc_pair(x: Nat, y: Nat, z: Nat) -> Bool:
    """z is x, and y is x or 1."""
    return (z == x) & ((y == x) | (y == 1))


@definition
def bc_dim(x: Nat, y: Nat, z: Nat) -> Bool:
    """The sizes x and y broadcast to z."""
    return bc_pair(x, y, z) | bc_pair(y, x, z)


@definition
def bc_eq(a: Shape, b: Shape, o: Shape) -> Bool:
    """Shapes of one rank broadcast to o on every axis."""
    return (a.len == o.len) & (b.len == o.len) & for_all(o.len, lambda k: bc_dim(a[k], b[k], o[k]))


@definition
def bc_rank(a: Shape, b: Shape, o: Shape) -> Bool:
    """o has the larger rank."""
    return o.len == maximum(a.len, b.len)


@definition
def bc_ok(a: Shape, b: Shape, o: Shape) -> Bool:
    """a and b broadcast to o."""
    return bc_rank(a, b, o) & bc_eq(pad(a, o.len), pad(b, o.len), o)


@definition
def stretches(a: Shape, o: Shape) -> Bool:
    """a alone broadcasts to o."""
    lead = o.len - a.len
    return (lead >= 0) & for_all(a.len, lambda k: (a[k] == o[lead + k]) | (a[k] == 1))


@definition
def aligned(s: Shape, r: Nat) -> Shape:
    """s with ones in front, at a rank that is at least its own."""
    require(s.len <= r, "the rank is at least that of s")
    return ones_then(r - s.len, s)


@definition
def broadcastable(a: Shape, b: Shape) -> Bool:
    """On each axis the sizes are equal, or one of them is 1."""
    r = maximum(a.len, b.len)
    p, q = aligned(a, r), aligned(b, r)
    return for_all(r, lambda k: (p[k] == q[k]) | (p[k] == 1) | (q[k] == 1))


@definition
def bc_shape(a: Shape, b: Shape) -> Shape:
    """What a and b broadcast to.

    Example:
        bc_shape(a=[3, 1], b=[4])
    """
    require(broadcastable(a, b), "sizes are equal or 1")
    r = maximum(a.len, b.len)
    p, q = aligned(a, r), aligned(b, r)
    return sequence(r, lambda k: where(p[k] == 1, q[k], p[k]))


@definition
def bc_index(a: Shape, i: Index) -> Index:
    """The index of shape a that a broadcast reads at i.

    Example:
        bc_index(a=[3, 1], i=[2, 3])
    """
    require(a.len <= i.len, "the index has at least the shape's axes")
    return sequence(a.len, lambda k: where(a[k] == 1, 0, i[i.len - a.len + k]))


def broadcasting(f: Callable[..., Real], *operands: Tensor) -> Tensor:
    """f, element by element, of tensors that are broadcast together."""
    shape = operands[0].shape
    for operand in operands[1:]:
        shape = bc_shape(shape, operand.shape)
    return tensor(shape, lambda i: f(*[x[bc_index(x.shape, i)] for x in operands]))
