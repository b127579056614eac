"""Reading and adding at indices along one axis."""

from opsem.spec import (
    Index,
    Indices,
    Int,
    Real,
    Tensor,
    axis_of,
    gradient,
    operator,
    require,
    setd,
    sum_over,
    tensor,
    where,
)


def _indexed_axis(x: Tensor, indices: Indices, axis: Int) -> Int:
    a = axis_of(x, axis)
    require(setd(indices.shape, a, 0) == setd(x.shape, a, 0), "the other axes agree")
    require((0 <= indices) & (indices < x.shape[a]), "each index is on the axis")
    return a


def _arriving(updates: Tensor, indices: Indices, a: Int, j: Index) -> Real:
    return sum_over(indices.shape[a], lambda k: where(indices[setd(j, a, k)] == j[a], updates[setd(j, a, k)], 0))


@operator
def gather(x: Tensor, indices: Indices, axis: Int) -> Tensor:
    """From each line along the axis, the elements that its line of indices lists.

    It picks the scores of chosen classes, or applies the order that a sort gave.

    Args:
        x: the tensor to read.
        indices: for each element of the result, its position along the axis of x.
        axis: the axis to index. A negative one counts from the last.

    Returns:
        out: the elements that were read.

    Example:
        gather(x=[[1, 2, 3], [4, 5, 6]], indices=[[2, 0], [1, 1]], axis=1)
    """
    a = _indexed_axis(x, indices, axis)
    return tensor(indices.shape, lambda i: x[setd(i, a, indices[i])])


@gradient(gather)
def gather_grad(dy: Tensor, x: Tensor, indices: Indices, axis: Int) -> Tensor:
    """Each element gets the sum of dy over the places that read it."""
    a = axis_of(x, axis)
    return tensor(x.shape, lambda j: _arriving(dy, indices, a, j))


@operator
def scatter_add(x: Tensor, indices: Indices, updates: Tensor, axis: Int) -> Tensor:
    """x with each update added at its index along the axis. Updates with one index add up.

    It makes histograms, and sums the messages that reach each node of a graph.

    Args:
        x: the values to start from.
        indices: for each update, its position along the axis of x.
        updates: the values to add.
        axis: the axis to index. A negative one counts from the last.

    Returns:
        out: x plus the updates that arrive at each element.

    Example:
        scatter_add(x=[[1, 2, 3], [4, 5, 6]], indices=[[2, 0], [1, 1]], updates=[[10, 20], [30, 40]], axis=1)
    """
    require(updates.shape == indices.shape, "one update for each index")
    a = _indexed_axis(x, indices, axis)
    return tensor(x.shape, lambda i: x[i] + _arriving(updates, indices, a, i))


@gradient(scatter_add)
def scatter_add_grad(dy: Tensor, x: Tensor, indices: Indices, updates: Tensor, axis: Int) -> tuple[Tensor, Tensor]:
    """dy goes to x, and each update gets dy at its index."""
    return tensor(x.shape, lambda j: dy[j]), gather(dy, indices, axis)
