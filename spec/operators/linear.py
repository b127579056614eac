"""Products of vectors and matrices."""

from opsem.spec import Tensor, gradient, join, operator, require, sum_over, tensor
from opsem.spec.theory.broadcasting import bc_index, bc_shape


@operator
def mv(w: Tensor, x: Tensor) -> Tensor:
    """The matrix w applied to the vector x.

    It is a linear layer on one example.

    Args:
        w: the matrix, as [rows, columns].
        x: a vector with an element for each column.

    Returns:
        out: w · x.

    Example:
        mv(w=[[1, 2, 3], [4, 5, 6]], x=[1, 2, -1])
    """
    m, n = w.dims(2)
    require(x.shape == [n], "one element for each column")
    return tensor([m], lambda i: sum_over([n], lambda k: w[i[0], k[0]] * x[k[0]]))


@operator
def mtv(w: Tensor, g: Tensor) -> Tensor:
    """The transpose of the matrix w applied to the vector g.

    It takes a gradient back through a linear layer, to its input.

    Args:
        w: the matrix, as [rows, columns].
        g: a vector with an element for each row.

    Returns:
        out: wᵀ · g.

    Example:
        mtv(w=[[1, 2, 3], [4, 5, 6]], g=[2, -1])
    """
    m, n = w.dims(2)
    require(g.shape == [m], "one element for each row")
    return tensor([n], lambda i: sum_over(m, lambda k: w[k, i[0]] * g[k]))


@operator
def outer(g: Tensor, x: Tensor) -> Tensor:
    """The matrix of the products of an element of g with an element of x.

    It is the gradient to the weights of a linear layer, for one example.

    Args:
        g: a vector with a factor for each row.
        x: a vector with a factor for each column.

    Returns:
        out: g ⊗ x.

    Example:
        outer(g=[1, -2], x=[1, 2, 3])
    """
    (m,), (n,) = g.dims(1), x.dims(1)
    return tensor([m, n], lambda i: g[i[0]] * x[i[1]])


@operator
def dot(x: Tensor, y: Tensor) -> Tensor:
    """The dot product of two vectors.

    It measures how far two vectors agree, as a score or a similarity.

    Args:
        x, y: a vector.

    Returns:
        out: the sum of the products, as a tensor of rank 0.

    Example:
        dot(x=[1, 2, 3], y=[4, 2, -1])
    """
    (n,) = x.dims(1)
    require(y.shape == [n], "the vectors have one length")
    return sum_over(n, lambda k: x[k] * y[k])


@operator
def frob(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the products of two matrices' matching elements.

    It is the dot product of matrices, in which the adjoint law of a layer's weights is stated.

    Args:
        a, b: a matrix.

    Returns:
        out: the sum of the products, as a tensor of rank 0.

    Example:
        frob(a=[[1, 2, 3], [4, 5, 6]], b=[[1, 2, -1], [2, 1, -2]])
    """
    m, n = a.dims(2)
    require(b.shape == [m, n], "the matrices have one shape")
    return sum_over([m, n], lambda i: a[i] * b[i])


@operator
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product over the last two axes. The axes before them broadcast.

    It is a linear layer on a batch, and most of the arithmetic in a transformer.

    Args:
        a: the left matrices, as [..., rows, inner].
        b: the right matrices, as [..., inner, columns].

    Returns:
        out: the products, as [..., rows, columns].

    Example:
        matmul(a=[[[1, 2, 3], [4, 5, 6]], [[1, 1, 1], [2, -1, 2]]], b=[[1, 2], [-1, 1], [2, -1]])
    """
    require((a.rank >= 2) & (b.rank >= 2), "both have at least two axes")
    require(a.shape[-1] == b.shape[-2], "a has a column for each row of b")
    left, right = a.shape[:-2], b.shape[:-2]
    return tensor(
        join(bc_shape(left, right), [a.shape[-2], b.shape[-1]]),
        lambda i: sum_over(
            a.shape[-1],
            lambda k: a[join(bc_index(left, i[:-2]), [i[-2], k])] * b[join(bc_index(right, i[:-2]), [k, i[-1]])],
        ),
    )


@gradient(mv)
def mv_grad(dy: Tensor, w: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """dy ⊗ x, and the transpose of w applied to dy."""
    return outer(dy, x), mtv(w, dy)


mtv_grad, outer_grad, dot_grad = mtv.gradient, outer.gradient, dot.gradient
frob_grad, matmul_grad = frob.gradient, matmul.gradient
