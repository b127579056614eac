"""Claims that look right and are not. `opsem prove examples/false_claims.py` refutes each one."""

from opsem import ops
from opsem.spec import (
    Bool,
    Indices,
    Real,
    Row,
    Shape,
    Tensor,
    gradient,
    require,
    tensor,
    theorem,
)
from opsem.spec.theory.trees import Addition, left_to_right, tree


@gradient(ops.tile)
def tile_grad_by_division(dy: Tensor, x: Tensor, reps: Shape) -> Tensor:
    """A formula that has been published. The gradient has to add up the copies."""
    return tensor(x.shape, lambda j: dy[j // x.shape])


@gradient(ops.copy_rows_to_tensor)
def copy_rows_grad_is_dy(dy: Tensor, x: Tensor, rows: Indices, row: Tensor) -> tuple[Tensor, Tensor]:
    """What Caffe2 computes at best. An overwritten row of x gets no gradient, so dy is too much."""
    return dy, ops.copy_rows_to_tensor_grad(dy, x, rows, row)[1]


@theorem
def first_half_is_every_other(x: Tensor, value: Real) -> Bool:
    """With all from index 1 on overwritten, x[0:h] is x[0:n:2]. True of vectors, false of matrices."""
    half = (x.shape + 1) // 2
    require(half >= 2)
    zero, update = 0 * half, tensor(half - 1, lambda _: value)
    first, every_other = ops.window(x, zero, half), ops.strided_slice(x, zero, x.shape, zero + 2)
    return ops.place(first, update, zero + 1) == ops.place(every_other, update, zero + 1)


@theorem
def reshape_is_transpose(x: Tensor) -> Bool:
    """Both have shape [k, m], but the elements are in another order."""
    m, k = x.dims(2)
    return ops.reshape(x, [k, m]) == ops.permute(x, [1, 0])


@theorem
def left_to_right_is_tree(add: Addition, row: Row) -> Bool:
    """The two are one tree up to three cells."""
    require(row.len >= 1)
    return left_to_right(add, row.len, row) == tree(add, row)
