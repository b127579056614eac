"""Copying rows."""

from opsem.spec import Indices, Tensor, operator, require, setd, tensor


@operator
def gather_rows(x: Tensor, rows: Indices) -> Tensor:
    """The listed rows of x, in that order. A row may be listed twice, and its gradients then add up."""
    (n,) = rows.dims(1)
    require(x.rank >= 1, "x has rows")
    require((0 <= rows) & (rows < x.shape[0]), "each row is in x")
    return tensor(setd(x.shape, 0, n), lambda i: x[setd(i, 0, rows[i[0]])])


gather_rows_grad = gather_rows.gradient
