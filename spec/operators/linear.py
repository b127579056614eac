"""Products of vectors and matrices."""

from opsem.spec import Tensor, gradient, join, operator, require, sum_over, tensor
from opsem.spec.theory.broadcasting import bc_index, bc_shape


@operator
def mv(w: Tensor, x: Tensor) -> Tensor:
    """The matrix w applied to the vector x.

    It is a linear layer on one example.
    """
    m, n = w.dims(2)
    require(x.shape == [n], "one entry for each column")
    return tensor([m], lambda i: sum_over([n], lambda k: w[i[0], k[0]] * x[k[0]]))


@operator
def mtv(w: Tensor, g: Tensor) -> Tensor:
    """The transpose of the matrix w applied to the vector g.

    It takes a gradient back through a linear layer, to its input.
    """
    m, n = w.dims(2)
    require(g.shape == [m], "one entry for each row")
    return tensor([n], lambda i: sum_over(m, lambda k: w[k, i[0]] * g[k]))


@operator
def outer(g: Tensor, x: Tensor) -> Tensor:
    """The matrix of the products of an entry of g with an entry of x.

    It is the gradient to the weights of a linear layer, for one example.
    """
    (m,), (n,) = g.dims(1), x.dims(1)
    return tensor([m, n], lambda i: g[i[0]] * x[i[1]])


@operator
def dot(x: Tensor, y: Tensor) -> Tensor:
    """The dot product of two vectors.

    It measures how far two vectors agree, as a score or a similarity.
    """
    (n,) = x.dims(1)
    require(y.shape == [n], "the vectors have one length")
    return sum_over(n, lambda k: x[k] * y[k])


@operator
def frob(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the products of two matrices' matching entries.

    It is the dot product of matrices, in which the adjoint law of a layer's weights is stated.
    """
    m, n = a.dims(2)
    require(b.shape == [m, n], "the matrices have one shape")
    return sum_over([m, n], lambda i: a[i] * b[i])


@operator
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product over the last two axes. The axes before them broadcast.

    It is a linear layer on a batch, and most of the arithmetic in a transformer.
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
