"""Normalising each row, which is a line along the last axis."""

from collections.abc import Callable

from opsem.spec import Index, Real, Tensor, gradient, join, operator, require, setd, sqrt, sum_over, tensor


def _row_mean(x: Tensor, i: Index, value: Callable[[Index], Real]) -> Real:
    return sum_over(x.shape[-1], lambda k: value(setd(i, x.rank - 1, k))) / x.shape[-1]


def _column_sums(x: Tensor, value: Callable[[Index], Real]) -> Tensor:
    return tensor([x.shape[-1]], lambda j: sum_over(x.shape[:-1], lambda i: value(join(i, j))))


def _centred(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: x[i] - _row_mean(x, i, lambda k: x[k]))


def _spread(x: Tensor, i: Index, eps: Real) -> Real:
    return sqrt(_row_mean(x, i, lambda k: x[k] * x[k]) + eps)


def _require_rows(x: Tensor, weight: Tensor, eps: Real) -> None:
    require(x.rank >= 1, "x has a last axis")
    require(weight.shape == [x.shape[-1]], "one weight for each element of a row")
    require(eps > 0, "eps is positive")


@operator
def rms_norm(x: Tensor, weight: Tensor, eps: Real) -> Tensor:
    """Each row over its root mean square, times a weight. eps is added under the root.

    It keeps the activations of a transformer at one scale.

    Args:
        x: the activations. A row is a line along the last axis.
        weight: a factor for each element of a row.
        eps: what is added to the mean square.

    Returns:
        out: the normalised rows.

    Example:
        rms_norm(x=[[1, 2, 2], [30, 0, -40]], weight=[1, 1, 2], eps=1e-6)
    """
    _require_rows(x, weight, eps)
    return tensor(x.shape, lambda i: x[i] / _spread(x, i, eps) * weight[i[-1]])


@gradient(rms_norm)
def rms_norm_grad(dy: Tensor, x: Tensor, weight: Tensor, eps: Real) -> tuple[Tensor, Tensor]:
    """To x, the weighted dy less its part along the row, over the root. To the weight, Σ dy · the scaled row."""

    def to_x(j: Index) -> Real:
        root, along = _spread(x, j, eps), _row_mean(x, j, lambda k: dy[k] * weight[k[-1]] * x[k])
        return (dy[j] * weight[j[-1]] - x[j] / root * (along / root)) / root

    return tensor(x.shape, to_x), _column_sums(x, lambda i: dy[i] * (x[i] / _spread(x, i, eps)))


@operator
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: Real) -> Tensor:
    """Each row less its mean, over its standard deviation, times a weight, plus a bias.

    It keeps the activations of a transformer centred and at one scale. The variance is the biased one, and eps
    is added to it under the root.

    Args:
        x: the activations. A row is a line along the last axis.
        weight: a factor for each element of a row.
        bias: a term for each element of a row.
        eps: what is added to the variance.

    Returns:
        out: the normalised rows.

    Example:
        layer_norm(x=[[1, 2, 3], [10, 40, 10]], weight=[1, 1, 2], bias=[0, 5, 0], eps=1e-5)
    """
    _require_rows(x, weight, eps)
    require(bias.shape == weight.shape, "one bias for each weight")
    scaled = rms_norm(_centred(x), weight, eps)
    return tensor(x.shape, lambda i: scaled[i] + bias[i[-1]])


@gradient(layer_norm)
def layer_norm_grad(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: Real) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of rms_norm, centred. The bias gets the sum of the rows of dy."""
    to_centred, to_weight = rms_norm_grad(dy, _centred(x), weight, eps)
    return _centred(to_centred), to_weight, _column_sums(x, lambda i: dy[i])
