"""Batches of matrices, all with the same batch axes. Operators are built from these steps and their gradients."""

from collections.abc import Callable

from opsem.spec.gradients import gradient, operator
from opsem.spec.parameters import Index, Int, Nat, Real, Shape, Tensor
from opsem.spec.primitives import exp, max_over, require, sum_over, tensor, where
from opsem.spec.theory.shapes import setd


def _swapped(i: Index) -> Index:
    return setd(setd(i, i.len - 1, i[-2]), i.len - 2, i[-1])


@operator
def transposed(x: Tensor) -> Tensor:
    """x with its last two axes swapped."""
    require(x.rank >= 2, "x has two axes")
    return tensor(_swapped(x.shape), lambda i: x[_swapped(i)])


@gradient(transposed)
def transposed_grad(dy: Tensor, x: Tensor) -> Tensor:
    """dy, transposed."""
    return tensor(x.shape, lambda j: dy[_swapped(j)])


def _product(a: Tensor, b: Tensor, shape: Shape, inner: Int) -> Tensor:
    return tensor(shape, lambda i: sum_over(inner, lambda k: a[setd(i, i.len - 1, k)] * b[setd(i, i.len - 2, k)]))


@operator
def bmm(a: Tensor, b: Tensor) -> Tensor:
    """The product of each matrix of a with its own matrix of b."""
    require((a.rank >= 2) & (b.rank == a.rank), "both have one rank, at least 2")
    require(a.shape[:-2] == b.shape[:-2], "the batch axes agree")
    require(a.shape[-1] == b.shape[-2], "a has a column for each row of b")
    return _product(a, b, setd(a.shape, a.rank - 1, b.shape[-1]), a.shape[-1])


@gradient(bmm)
def bmm_grad(dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """dy · bᵀ, and aᵀ · dy."""
    return _product(dy, transposed(b), a.shape, b.shape[-1]), _product(transposed(a), dy, b.shape, a.shape[-2])


@operator
def repeat_each(x: Tensor, a: Nat, size: Nat) -> Tensor:
    """x with each place on axis a repeated, so that the axis has the given size."""
    require(a < x.rank, "x has the axis")
    require((x.shape[a] >= 1) & (size % x.shape[a] == 0), "the size is a multiple of that of the axis")
    return tensor(setd(x.shape, a, size), lambda i: x[setd(i, a, i[a] // (size // x.shape[a]))])


@gradient(repeat_each)
def repeat_each_grad(dy: Tensor, x: Tensor, a: Nat, size: Nat) -> Tensor:
    """The sum over the repeats."""
    times = size // x.shape[a]
    return tensor(x.shape, lambda j: sum_over(times, lambda t: dy[setd(j, a, j[a] * times + t)]))


def _seen(i: Index, ahead: Int, value: Real, otherwise: Real | float) -> Real:
    return where(i[-1] <= i[-2] + ahead, value, otherwise)


def _over_row(fold: Callable[..., Real], x: Tensor, i: Index, value: Callable[[Index], Real]) -> Real:
    return fold(x.shape[-1], lambda k: value(setd(i, x.rank - 1, k)))


@operator
def causal_softmax(x: Tensor, ahead: Int) -> Tensor:
    """The softmax of the elements that each row sees, and 0 for the others. Row r sees the columns up to r + ahead."""
    require(x.rank >= 2, "x has two axes")

    def element(i: Index) -> Real:
        # A row that sees any column sees the first, so that can stand in for the others.
        peak = _over_row(max_over, x, i, lambda k: _seen(k, ahead, x[k], x[setd(i, x.rank - 1, 0)]))
        mass = _over_row(sum_over, x, i, lambda k: _seen(k, ahead, exp(x[k] - peak), 0))
        return _seen(i, ahead, exp(x[i] - peak) / mass, 0)

    return tensor(x.shape, element)


@gradient(causal_softmax)
def causal_softmax_grad(dy: Tensor, x: Tensor, ahead: Int) -> Tensor:
    """y · (dy - Σ dy · y) over the elements that a row sees, where y is their softmax."""
    y = causal_softmax(x, ahead)

    def element(j: Index) -> Real:
        mean = _over_row(sum_over, x, j, lambda k: _seen(k, ahead, dy[k] * y[k], 0))
        return _seen(j, ahead, y[j] * (dy[j] - mean), 0)

    return tensor(x.shape, element)
