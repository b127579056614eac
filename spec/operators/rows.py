"""Copying tensors and their rows."""

from opsem.spec import Bool, Indices, Int, Tensor, exists, gradient, operator, require, setd, sum_over, tensor, where


@operator
def identity(x: Tensor) -> Tensor:
    """A copy of x.

    It is the meaning of a copy between layouts, buffers or devices: every bit arrives.

    Args:
        x: the tensor to copy.

    Returns:
        out: the copy.

    Example:
        identity(x=[[1, 2, 3], [4, 5, 6]])
    """
    return tensor(x.shape, lambda i: x[i])


@gradient(identity)
def identity_grad(dy: Tensor, x: Tensor) -> Tensor:
    """A copy of dy."""
    return identity(dy)


def _require_rows(x: Tensor, rows: Indices) -> Int:
    (n,) = rows.dims(1)
    require(x.rank >= 1, "x has rows")
    require((0 <= rows) & (rows < x.shape[0]), "each row is in x")
    return n


@operator
def gather_rows(x: Tensor, rows: Indices) -> Tensor:
    """The listed rows of x, in that order. A row may be listed twice, and its gradients then add up.

    It is the lookup in an embedding table.

    Args:
        x: the table. A row is a slice along the first axis.
        rows: the numbers of the rows to read.

    Returns:
        out: a row for each listed number.

    Example:
        gather_rows(x=[[1, 2], [3, 4], [5, 6], [7, 8]], rows=[2, 0, 2])
    """
    return tensor(setd(x.shape, 0, _require_rows(x, rows)), lambda i: x[setd(i, 0, rows[i[0]])])


gather_rows_grad = gather_rows.gradient


def _is_listed(rows: Indices, r: Int) -> Bool:
    return exists(rows.shape[0], lambda k: rows[k] == r)


@operator
def copy_rows_to_tensor(x: Tensor, rows: Indices, row: Tensor) -> Tensor:
    """A copy of the matrix x in which each listed row is the vector row.

    It resets chosen elements of an embedding table to one starting value.

    Args:
        x: the matrix to start from.
        rows: the numbers of the rows to overwrite.
        row: the vector to write in each.

    Returns:
        out: x, with those rows overwritten.

    Example:
        copy_rows_to_tensor(x=[[1, 2], [3, 4], [5, 6]], rows=[2, 0], row=[10, 20])
    """
    _, width = x.dims(2)
    _require_rows(x, rows)
    require(row.shape == [width], "the row is as wide as x")
    return tensor(x.shape, lambda i: where(_is_listed(rows, i[0]), row[i[1]], x[i]))


@gradient(copy_rows_to_tensor)
def copy_rows_to_tensor_grad(dy: Tensor, x: Tensor, rows: Indices, row: Tensor) -> tuple[Tensor, Tensor]:
    """The listed rows of dy go to row, each once however often it is listed. The others go to x."""
    to_row = tensor(row.shape, lambda j: sum_over(x.shape[0], lambda r: where(_is_listed(rows, r), dy[r, j[0]], 0)))
    return tensor(x.shape, lambda j: where(_is_listed(rows, j[0]), 0, dy[j])), to_row
