"""Rewrite rules of the kind that tensor compilers use. None has a hint: each is proved from its statement."""

from collections.abc import Callable

from opsem.spec import (
    Bool,
    Int,
    Mask,
    Nat,
    Real,
    Shape,
    Tensor,
    axis_of,
    bc_shape,
    broadcastable,
    compose,
    is_permutation,
    minimum,
    numel,
    require,
    setd,
    stretches,
    tensor,
    theorem,
)
from opsem.spec.operators import broadcast
from opsem.spec.operators.broadcast import add, broadcast_to, mul
from opsem.spec.operators.layout import flip, permute, reshape
from opsem.spec.operators.linear import matmul
from opsem.spec.operators.reductions import sum_axis
from opsem.spec.operators.tile import tile
from opsem.spec.operators.windows import concat, pad, place, strided_slice, window
from opsem.spec.theory.flat_kernels import map2


def _require_ranks(x: Tensor, *shapes: Shape) -> None:
    for shape in shapes:
        require(shape.len == x.rank)


def _require_together(a: Shape, b: Shape, c: Shape) -> None:
    require(broadcastable(a, b) & broadcastable(bc_shape(a, b), c), "the shapes broadcast together")


def _joined_axis(axis: Int, x: Tensor, *others: Tensor) -> Int:
    a = axis_of(x, axis)
    for other in others:
        require(setd(x.shape, a, 0) == setd(other.shape, a, 0), "the other axes agree")
    return a


@theorem
def mul_distributes(x: Tensor, y: Tensor, z: Tensor) -> Bool:
    """x·z + y·z = (x + y)·z, with broadcasting."""
    _require_together(x.shape, y.shape, z.shape)
    return add(mul(x, z), mul(y, z)) == mul(add(x, y), z)


@theorem
def where_not(p: Mask, x: Tensor, y: Tensor) -> Bool:
    """Negating the mask swaps the branches."""
    _require_together(p.shape, x.shape, y.shape)
    return broadcast.where(~p, x, y) == broadcast.where(p, y, x)


@theorem
def broadcast_to_map2(f: Callable[[Real, Real], Real], x: Tensor, y: Tensor, shape: Shape) -> Bool:
    """Broadcasting commutes with any element-wise operation."""
    require(stretches(x.shape, shape) & stretches(y.shape, shape))
    return map2(f, broadcast_to(x, shape), broadcast_to(y, shape)) == broadcast_to(map2(f, x, y), shape)


@theorem
def permute_permute(x: Tensor, p: Shape, q: Shape) -> Bool:
    """Two permutations are one."""
    _require_ranks(x, p, q)
    require(is_permutation(p) & is_permutation(q))
    return permute(permute(x, p), q) == permute(x, compose(p, q))


@theorem
def window_window(x: Tensor, start: Shape, size: Shape, inner_start: Shape, inner_size: Shape) -> Bool:
    """A window of a window is a window."""
    _require_ranks(x, start, size, inner_start, inner_size)
    require((start + size <= x.shape) & (inner_start + inner_size <= size))
    return window(window(x, start, size), inner_start, inner_size) == window(x, start + inner_start, inner_size)


@theorem
def strided_slice_strided_slice(x: Tensor, a: Shape, b: Shape, s: Shape, c: Shape, d: Shape, t: Shape) -> Bool:
    """x[a:b:s][c:d:t] is one strided slice, with its start and stop clamped to b."""
    _require_ranks(x, a, b, s, c, d, t)
    require((a <= b) & (b <= x.shape) & (s >= 1) & (t >= 1))
    first = strided_slice(x, a, b, s)
    require((c <= d) & (d <= first.shape))
    return strided_slice(first, c, d, t) == strided_slice(x, minimum(a + c * s, b), minimum(a + d * s, b), s * t)


@theorem
def strided_slice_concat(x: Tensor, y: Tensor, axis: Int, start: Shape, stop: Shape, step: Shape) -> Bool:
    """A slice of concat(x, y) that lies in y is a slice of y."""
    a = _joined_axis(axis, x, y)
    _require_ranks(x, start, stop, step)
    require((start <= stop) & (stop <= concat(x, y, axis).shape) & (step >= 1) & (start[a] >= x.shape[a]))
    in_y = [setd(bound, a, bound[a] - x.shape[a]) for bound in (start, stop)]
    return strided_slice(concat(x, y, axis), start, stop, step) == strided_slice(y, *in_y, step)


@theorem
def strided_slice_pad(x: Tensor, before: Shape, after: Shape, between: Shape, value: Real) -> Bool:
    """Slicing the original elements out of a padded tensor gives the input."""
    _require_ranks(x, before, after, between)
    padded = pad(x, before, after, between, value)
    return strided_slice(padded, before, padded.shape - after, between + 1) == x


@theorem
def concat_assoc(x: Tensor, y: Tensor, z: Tensor, axis: Int) -> Bool:
    """Concatenation is associative."""
    _joined_axis(axis, x, y, z)
    return concat(concat(x, y, axis), z, axis) == concat(x, concat(y, z, axis), axis)


@theorem
def flip_concat(x: Tensor, y: Tensor, axis: Int) -> Bool:
    """Flipping the joined axis flips each part and swaps them."""
    _joined_axis(axis, x, y)
    return flip(concat(x, y, axis), axis) == concat(flip(y, axis), flip(x, axis), axis)


@theorem
def place_constant(x: Tensor, shape: Shape, start: Shape, value: Real) -> Bool:
    """Placing into a constant is padding."""
    _require_ranks(x, shape, start)
    require(start + x.shape <= shape)
    return place(tensor(shape, lambda _: value), x, start) == pad(x, start, shape - start - x.shape, 0 * start, value)


@theorem
def place_window_place(x: Tensor, update: Tensor, start: Shape, size: Shape, offset: Shape) -> Bool:
    """Taking a window, placing into it and placing it back is one place."""
    _require_ranks(x, update.shape, start, size, offset)
    require((start + size <= x.shape) & (offset + update.shape <= size))
    return place(x, place(window(x, start, size), update, offset), start) == place(x, update, start + offset)


@theorem
def sum_axis_comm(x: Tensor, a: Nat, b: Nat) -> Bool:
    """Sums over two axes commute."""
    require((a < b) & (b < x.rank))
    return sum_axis(sum_axis(x, b), a) == sum_axis(sum_axis(x, a), b - 1)


@theorem
def sum_axis_concat(x: Tensor, y: Tensor, axis: Int) -> Bool:
    """The sum of a concatenation over the joined axis is the sum of the sums."""
    _joined_axis(axis, x, y)
    return sum_axis(concat(x, y, axis), axis) == add(sum_axis(x, axis), sum_axis(y, axis))


@theorem
def matmul_assoc(a: Tensor, b: Tensor, c: Tensor) -> Bool:
    """The matrix product is associative, with batch axes that broadcast."""
    require((a.rank >= 2) & (b.rank >= 2) & (c.rank >= 2))
    require((a.shape[-1] == b.shape[-2]) & (b.shape[-1] == c.shape[-2]))
    _require_together(a.shape[:-2], b.shape[:-2], c.shape[:-2])
    return matmul(matmul(a, b), c) == matmul(a, matmul(b, c))


@theorem
def sum_axis_broadcast_to(x: Tensor, axis: Int, k: Nat) -> Bool:
    """Summing a broadcast axis of size k multiplies by k."""
    a = axis_of(x, axis)
    require(x.shape[a] == 1)
    return sum_axis(broadcast_to(x, setd(x.shape, a, k)), axis) == k * sum_axis(x, axis)


@theorem
def reshape_reshape(x: Tensor, a: Shape, b: Shape) -> Bool:
    """Two reshapes are one."""
    require((numel(a) == numel(x.shape)) & (numel(b) == numel(x.shape)))
    return reshape(reshape(x, a), b) == reshape(x, b)


@theorem
def sum_by_tiles(x: Tensor, m: Nat, k: Nat) -> Bool:
    """Summing a vector of m·k elements tile by tile is summing it."""
    require(x.shape == [m * k])
    return sum_axis(sum_axis(reshape(x, [m, k]), 1), 0) == sum_axis(x, 0)


@theorem
def reshape_concat(x: Tensor, y: Tensor) -> Bool:
    """Flattening a concatenation on axis 0 concatenates the flattenings."""
    require((x.rank >= 1) & (y.rank >= 1) & (x.shape[1:] == y.shape[1:]))

    def flat(z: Tensor) -> Tensor:
        return reshape(z, [numel(z.shape)])

    return flat(concat(x, y, 0)) == concat(flat(x), flat(y), 0)


@theorem
def tile_tile(x: Tensor, a: Shape, b: Shape) -> Bool:
    """Tiling twice is tiling by the product."""
    _require_ranks(x, a, b)
    return tile(tile(x, a), b) == tile(x, a * b)
