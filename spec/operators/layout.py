"""The same elements in another arrangement."""

from opsem.spec import (
    Int,
    Shape,
    Tensor,
    axis_of,
    flatten,
    gradient,
    is_permutation,
    numel,
    operator,
    require,
    sequence,
    setd,
    tensor,
    unflatten,
)
from opsem.spec.theory.shapes import compose, inverse


@operator
def reshape(x: Tensor, shape: Shape) -> Tensor:
    """The same row-major sequence of elements, in another shape.

    It splits or merges axes, as when features become heads.

    Args:
        x: the tensor to rearrange.
        shape: the new shape. Each size is given: there is no -1.

    Returns:
        out: the elements of x, in the new shape.

    Example:
        reshape(x=[[1, 2, 3], [4, 5, 6]], shape=[3, 2])
    """
    require(numel(shape) == numel(x.shape), "the element counts are equal")
    return tensor(shape, lambda i: x[unflatten(x.shape, flatten(shape, i))])


@gradient(reshape)
def reshape_grad(dy: Tensor, x: Tensor, shape: Shape) -> Tensor:
    """dy in the shape of x."""
    return reshape(dy, x.shape)


@operator
def permute(x: Tensor, perm: Shape) -> Tensor:
    """x with its axes reordered: axis k of the result is axis perm[k] of x.

    It transposes matrices, and changes a layout such as NCHW to NHWC.

    Args:
        x: the tensor to rearrange.
        perm: for each axis of the result, the axis of x that it is.

    Returns:
        out: x, with its axes in the new order.

    Example:
        permute(x=[[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [10, 11, 12]]], perm=[2, 0, 1])
    """
    require(perm.len == x.rank, "one element for each axis")
    require(is_permutation(perm), "each axis is listed once")
    return tensor(sequence(x.rank, lambda k: x.shape[perm[k]]), lambda i: x[compose(i, inverse(perm))])


@gradient(permute)
def permute_grad(dy: Tensor, x: Tensor, perm: Shape) -> Tensor:
    """dy with its axes put back."""
    return tensor(x.shape, lambda j: dy[compose(j, perm)])


@operator
def flip(x: Tensor, axis: Int) -> Tensor:
    """x with one axis reversed.

    It runs a sequence backward, or mirrors an image or a filter.

    Args:
        x: the tensor to reverse.
        axis: the axis to reverse. A negative one counts from the last.

    Returns:
        out: x, reversed.

    Example:
        flip(x=[[1, 2, 3], [4, 5, 6]], axis=1)
    """
    a = axis_of(x, axis)
    return tensor(x.shape, lambda i: x[setd(i, a, x.shape[a] - 1 - i[a])])


@gradient(flip)
def flip_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """dy with that axis reversed."""
    return flip(dy, axis)
