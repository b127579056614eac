"""Broadcasting of shapes."""

from opsem.spec import Bool, Shape, bc_shape, broadcastable, implies, require, stretches, theorem
from opsem.spec.theory.broadcasting import bc_ok


@theorem
def bc_ok_comm(a: Shape, b: Shape, o: Shape) -> Bool:
    """Broadcasting is symmetric."""
    return bc_ok(a, b, o) == bc_ok(b, a, o)


@theorem
def bc_ok_self(a: Shape) -> Bool:
    """Broadcasting is idempotent."""
    return bc_ok(a, a, a)


@theorem
def bc_ok_unit(a: Shape) -> Bool:
    """The shape of a scalar is the unit."""
    return bc_ok(a, [], a) & bc_ok([], a, a)


@theorem
def bc_ok_unique(a: Shape, b: Shape, o: Shape, other: Shape) -> Bool:
    """There is at most one result."""
    require(bc_ok(a, b, o) & bc_ok(a, b, other))
    return o == other


@theorem
def bc_ok_bc_shape(a: Shape, b: Shape, o: Shape) -> Bool:
    """That result is the shape that the operators give."""
    return bc_ok(a, b, o) == (broadcastable(a, b) & (o == bc_shape(a, b)))


@theorem
def bc_ok_assoc(a: Shape, b: Shape, c: Shape, ab: Shape, o: Shape) -> Bool:
    """Broadcasting is associative: if one grouping has a result, the other has the same."""
    require(bc_ok(a, b, ab) & bc_ok(ab, c, o))
    return broadcastable(b, c) & bc_ok(a, bc_shape(b, c), o)


@theorem
def bc_ok_stretches(a: Shape, b: Shape, o: Shape) -> Bool:
    """Each operand broadcasts to the result on its own."""
    return implies(bc_ok(a, b, o), stretches(a, o) & stretches(b, o))
