"""Tiling."""

from opsem.spec import Shape, Tensor, gradient, operator, require, sum_over, tensor


@operator
def tile(x: Tensor, reps: Shape) -> Tensor:
    """Repeat x along every axis.

    It makes a copy for each beam or sample, or lays a pattern out over a larger grid.

    Args:
        x: the tensor to repeat.
        reps: the number of copies along each axis.

    Returns:
        out: the copies, side by side.

    Example:
        tile(x=[[1, 2], [3, 4]], reps=[2, 3])
    """
    require(reps.len == x.rank, "one count for each axis")
    return tensor(x.shape * reps, lambda i: x[i % x.shape])


@gradient(tile)
def tile_grad(dy: Tensor, x: Tensor, reps: Shape) -> Tensor:
    """Each element of x gets the sum over its copies."""
    return tensor(x.shape, lambda j: sum_over(reps, lambda t: dy[t * x.shape + j]))
