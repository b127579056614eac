"""Broadcasting, its adjoint, and arithmetic that broadcasts."""

from opsem.spec import Mask, Shape, Tensor, gradient, operator, primitives, require, sequence, sum_over, tensor
from opsem.spec.theory.broadcasting import aligned, bc_index, broadcasting, stretches


@operator
def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """x repeated to fill a shape. The two are aligned from the right, and a size-1 or missing axis repeats.

    It gives every example of a batch the same bias, mask or table.

    Args:
        x: the tensor to repeat.
        shape: the shape to fill.

    Returns:
        out: x, repeated.

    Example:
        broadcast_to(x=[[1], [2]], shape=[2, 2, 3])
    """
    require(stretches(x.shape, shape), "x broadcasts to the shape")
    return tensor(shape, lambda i: x[bc_index(x.shape, i)])


@operator
def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """x summed down to a shape that broadcasts to its own: the adjoint of broadcast_to.

    It takes a gradient back to an argument that was broadcast.

    Args:
        x: the tensor to sum.
        shape: the shape to end with.

    Returns:
        out: for each element, the sum of those that a broadcast would copy it to.

    Example:
        sum_to(x=[[1, 2, 3], [4, 5, 6]], shape=[2, 1])
    """
    require(stretches(shape, x.shape), "the shape broadcasts to x")
    lead, kept = x.rank - shape.len, aligned(shape, x.rank)
    copies = sequence(x.rank, lambda k: primitives.where(kept[k] == 1, x.shape[k], 1))
    return tensor(
        shape,
        lambda j: sum_over(
            copies, lambda t: x[t + sequence(x.rank, lambda k: primitives.where(k < lead, 0, j[k - lead]))]
        ),
    )


@gradient(broadcast_to)
def broadcast_to_grad(dy: Tensor, x: Tensor, shape: Shape) -> Tensor:
    """dy summed over the repeats."""
    return sum_to(dy, x.shape)


@gradient(sum_to)
def sum_to_grad(dy: Tensor, x: Tensor, shape: Shape) -> Tensor:
    """dy repeated for each term of its sum."""
    return broadcast_to(dy, x.shape)


@operator
def add(x: Tensor, y: Tensor) -> Tensor:
    """x + y, element by element. Both broadcast.

    It adds a bias, or a residual connection.

    Args:
        x: the first term.
        y: the second term.

    Returns:
        out: the sums.

    Example:
        add(x=[[1], [2]], y=[10, 20, 30])
    """
    return broadcasting(lambda a, b: a + b, x, y)


@operator
def sub(x: Tensor, y: Tensor) -> Tensor:
    """x - y, element by element. Both broadcast.

    It centres values, or gives the errors of a prediction.

    Args:
        x: what is subtracted from.
        y: what is subtracted.

    Returns:
        out: the differences.

    Example:
        sub(x=[[1], [2]], y=[10, 20, 30])
    """
    return broadcasting(lambda a, b: a - b, x, y)


@operator
def mul(x: Tensor, y: Tensor) -> Tensor:
    """x * y, element by element. Both broadcast.

    It applies a scale, a gate or a dropout mask.

    Args:
        x: the first factor.
        y: the second factor.

    Returns:
        out: the products.

    Example:
        mul(x=[[1], [2]], y=[10, 20, 30])
    """
    return broadcasting(lambda a, b: a * b, x, y)


@operator
def div(x: Tensor, y: Tensor) -> Tensor:
    """x / y, element by element, for floats. Both broadcast.

    It normalises values by a total or a spread.

    Args:
        x: the dividend.
        y: the divisor.

    Returns:
        out: the quotients.

    Example:
        div(x=[[1], [2]], y=[1, 2, 4])
    """
    return broadcasting(lambda a, b: a / b, x, y)


@operator
def where(mask: Mask, x: Tensor, y: Tensor) -> Tensor:
    """x where the mask is true, and y elsewhere. All three broadcast.

    It masks elements out, even an infinity or a NaN, which a factor of 0 would not remove.

    Args:
        mask: which of the two to take.
        x: the values where the mask is true.
        y: the values where it is false.

    Returns:
        out: the chosen values.

    Example:
        where(mask=[True, False, True], x=[[1, 2, 3], [4, 5, 6]], y=[[-1], [-2]])
    """
    return broadcasting(primitives.where, mask, x, y)


where_grad = where.gradient
add_grad, sub_grad, mul_grad, div_grad = add.gradient, sub.gradient, mul.gradient, div.gradient
