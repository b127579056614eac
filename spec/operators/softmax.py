"""Softmax and its kin. Each subtracts the maximum, so that no finite input overflows."""

from opsem.spec import (
    Expr,
    Index,
    Int,
    Real,
    Tensor,
    axis_of,
    exp,
    finite_or_zero,
    gradient,
    insert,
    log,
    max_over,
    operator,
    remove,
    require,
    setd,
    sum_over,
    tensor,
)
from opsem.spec.theory.shapes import nonempty_axis


def _peak(x: Tensor, a: Int, i: Index) -> Real:
    return max_over(x.shape[a], lambda k: x[setd(i, a, k)])


def _mass(x: Tensor, a: Int, i: Index, shift: Expr) -> Real:
    return sum_over(x.shape[a], lambda k: exp(x[setd(i, a, k)] - shift))


@operator
def softmax(x: Tensor, axis: Int) -> Tensor:
    """exp(x), scaled so that each line along the axis sums to 1. An element of -inf is masked out.

    It turns scores into probabilities, in a classifier or in attention.

    Args:
        x: the scores.
        axis: the axis to normalise along. A negative one counts from the last.

    Returns:
        out: the probabilities.

    Example:
        softmax(x=[[1, 2, 3], [0, -inf, 0]], axis=-1)
    """
    a = nonempty_axis(x, axis)
    return tensor(x.shape, lambda i: exp(x[i] - _peak(x, a, i)) / _mass(x, a, i, _peak(x, a, i)))


@gradient(softmax)
def softmax_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """y · (dy - Σ dy · y), where y is the softmax."""
    a, y = axis_of(x, axis), softmax(x, axis)
    return tensor(
        x.shape, lambda j: y[j] * (dy[j] - sum_over(x.shape[a], lambda k: dy[setd(j, a, k)] * y[setd(j, a, k)]))
    )


@operator
def log_softmax(x: Tensor, axis: Int) -> Tensor:
    """The logarithm of the softmax.

    It gives log-probabilities for a loss, even where the probabilities themselves would underflow.

    Args:
        x: the scores.
        axis: the axis to normalise along. A negative one counts from the last.

    Returns:
        out: the logarithms of the probabilities.

    Example:
        log_softmax(x=[[1, 2, 3], [0, -1000, 0]], axis=-1)
    """
    a = nonempty_axis(x, axis)
    return tensor(x.shape, lambda i: x[i] - _peak(x, a, i) - log(_mass(x, a, i, _peak(x, a, i))))


@gradient(log_softmax)
def log_softmax_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """dy - softmax · Σ dy."""
    a, y = axis_of(x, axis), softmax(x, axis)
    return tensor(x.shape, lambda j: dy[j] - y[j] * sum_over(x.shape[a], lambda k: dy[setd(j, a, k)]))


@operator
def logsumexp(x: Tensor, axis: Int) -> Tensor:
    """log Σ exp(x) over one axis, which is dropped. A line that is all -inf gives -inf.

    It adds probabilities that are held as logarithms, and is the normaliser of a softmax.

    Args:
        x: the logarithms of the terms.
        axis: the axis to sum over. A negative one counts from the last.

    Returns:
        out: the logarithms of the sums.

    Example:
        logsumexp(x=[[1, 2, 3], [0, -inf, 0]], axis=-1)
    """
    a = nonempty_axis(x, axis)

    def element(i: Index) -> Real:
        shift = finite_or_zero(_peak(x, a, insert(i, a, 0)))
        return log(_mass(x, a, insert(i, a, 0), shift)) + shift

    return tensor(remove(x.shape, a), element)


@gradient(logsumexp)
def logsumexp_grad(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    """dy · softmax."""
    a, y = axis_of(x, axis), softmax(x, axis)
    return tensor(x.shape, lambda j: dy[remove(j, a)] * y[j])


@operator
def tempered_softmax(x: Tensor, temperature: Real, axis: Int) -> Tensor:
    """The softmax of x / temperature.

    It is the smooth stand-in for a one-hot row, which it nears as the temperature falls.

    Args:
        x: the scores.
        temperature: what the scores are divided by.
        axis: the axis to normalise along. A negative one counts from the last.

    Returns:
        out: the probabilities.

    Example:
        tempered_softmax(x=[[1, 2, 3], [0, 0, 1]], temperature=0.5, axis=-1)
    """
    require(temperature > 0, "the temperature is positive")
    return softmax(x / temperature, axis)


tempered_softmax_grad = tempered_softmax.gradient
