"""Reductions over one axis."""

from opsem.spec import (
    Bool,
    Index,
    Indices,
    Int,
    Real,
    Tensor,
    axis_of,
    gradient,
    insert,
    max_over,
    operator,
    remove,
    require,
    rounded,
    sequence,
    setd,
    sum_over,
    tensor,
    where,
)
from opsem.spec.operators.layout import flip
from opsem.spec.theory.shapes import nonempty_axis
from opsem.spec.theory.trees import tree


@operator
def sum_axis(x: Tensor, axis: Int) -> Tensor:
    """The sum over one axis, which is dropped.

    It pools features, or totals a loss or a gradient over a batch.

    Args:
        x: the terms.
        axis: the axis to sum over. A negative one counts from the last.

    Returns:
        out: the sums.

    Example:
        sum_axis(x=[[1, 2, 3], [4, 5, 6]], axis=1)
    """
    a = axis_of(x, axis)
    return tensor(remove(x.shape, a), lambda i: sum_over(x.shape[a], lambda k: x[insert(i, a, k)]))


@gradient(sum_axis)
def sum_axis_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """dy repeated along the axis."""
    a = axis_of(x, axis)
    return tensor(x.shape, lambda j: dy[remove(j, a)])


@operator
def sum_axis_keep(x: Tensor, axis: Int) -> Tensor:
    """The sum over one axis, which is kept with size 1.

    It gives totals that broadcast against x, as a normalisation needs.

    Args:
        x: the terms.
        axis: the axis to sum over. A negative one counts from the last.

    Returns:
        out: the sums.

    Example:
        sum_axis_keep(x=[[1, 2, 3], [4, 5, 6]], axis=1)
    """
    a = axis_of(x, axis)
    return tensor(setd(x.shape, a, 1), lambda i: sum_over(x.shape[a], lambda k: x[setd(i, a, k)]))


@gradient(sum_axis_keep)
def sum_axis_keep_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """dy repeated along the axis."""
    a = axis_of(x, axis)
    return tensor(x.shape, lambda j: dy[setd(j, a, 0)])


@operator
def mean_axis(x: Tensor, axis: Int) -> Tensor:
    """The sum over one axis, divided by its size. The mean of nothing is NaN.

    It pools features, or averages over a batch.

    Args:
        x: the values.
        axis: the axis to average over. A negative one counts from the last.

    Returns:
        out: the means.

    Example:
        mean_axis(x=[[1, 2, 3], [4, 5, 6]], axis=0)
    """
    size = x.shape[axis_of(x, axis)]
    return sum_axis(x, axis) / size


@gradient(mean_axis)
def mean_axis_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """dy repeated along the axis, and divided by its size."""
    return sum_axis_grad(dy, x, axis) / x.shape[axis_of(x, axis)]


@operator
def max_axis(x: Tensor, axis: Int) -> Tensor:
    """The maximum over one axis, which is dropped. A NaN wins, and equal maxima share the gradient.

    It pools by the strongest response, and gives the shift that keeps a softmax from overflowing.

    Args:
        x: the values.
        axis: the axis to search. A negative one counts from the last.

    Returns:
        out: the maxima.

    Example:
        max_axis(x=[[1, 5, 3], [-4, -2, -6]], axis=1)
    """
    a = nonempty_axis(x, axis)
    return tensor(remove(x.shape, a), lambda i: max_over(x.shape[a], lambda k: x[insert(i, a, k)]))


max_axis_grad = max_axis.gradient


@operator
def argmax(x: Tensor, axis: Int) -> Indices:
    """Where the first maximum is along one axis, which is dropped. A NaN counts as the largest.

    It gives the predicted class, or the next token of greedy decoding.

    Args:
        x: the values.
        axis: the axis to search. A negative one counts from the last.

    Returns:
        out: the position of each first maximum along the axis.

    Example:
        argmax(x=[[1, 3, 5, 2], [4, 7, 0, 7]], axis=1)
    """
    a = nonempty_axis(x, axis)
    top, last = max_axis(x, axis), x.shape[a] - 1

    def is_top(i: Index, value: Real) -> Bool:
        return (value == top[i]) | (value != value)

    return tensor(
        top.shape, lambda i: last - max_over(x.shape[a], lambda k: where(is_top(i, x[insert(i, a, k)]), last - k, 0))
    )


@operator
def cumsum(x: Tensor, axis: Int) -> Tensor:
    """The running sum along one axis, each element's own value included.

    It turns lengths into offsets, and probabilities into a distribution to sample from.

    Args:
        x: the terms.
        axis: the axis to sum along. A negative one counts from the last.

    Returns:
        out: the running sums.

    Example:
        cumsum(x=[[1, 2, 3], [4, 5, 6]], axis=1)
    """
    a = axis_of(x, axis)
    return tensor(x.shape, lambda i: sum_over(i[a] + 1, lambda k: x[setd(i, a, k)]))


@gradient(cumsum)
def cumsum_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """The running sum of dy from the other end."""
    return flip(cumsum(flip(dy, axis), axis), axis)


@operator
def tree_sum(x: Tensor) -> Tensor:
    """A vector summed in one fixed order: neighbours in pairs, an odd last cell carried up, until one is left.

    It gives the same bits on every device and for every power-of-two block size, so a run can be reproduced.

    Args:
        x: a vector of terms.

    Returns:
        out: the sum, as a tensor of rank 0.

    Example:
        tree_sum(x=[1, 2, 3, 4, 5])
    """
    (n,) = x.dims(1)
    require(n >= 1, "the vector is not empty")
    return tree(lambda a, b: rounded(a + b), sequence(n, lambda k: x[k]))


@gradient(tree_sum)
def tree_sum_grad(dy: Tensor, x: Tensor) -> Tensor:
    """dy for each element."""
    return tensor(x.shape, lambda j: dy[()])
