"""Kernels that pass a test on one shape with `np.allclose`, and are wrong.

opsem check tile examples/faulty_kernels.py:faulty_tile
opsem check softmax examples/faulty_kernels.py:faulty_softmax
opsem check mv examples/faulty_kernels.py:faulty_mv
opsem check gather_rows_grad examples/faulty_kernels.py:faulty_gather_rows_grad
"""

import numpy as np


def faulty_tile(x, reps):
    """Copies x in the order in which it lies in memory, which is only right if it is contiguous."""
    return np.tile(x.ravel(order="K").reshape(x.shape), reps)


def faulty_softmax(x, axis):
    """Starts its running maximum at 0, so a row of very negative logits underflows."""
    weights = np.exp(x - x.max(axis, keepdims=True, initial=0))
    return weights / weights.sum(axis, keepdims=True)


def faulty_mv(w, x):
    """Works in blocks of 256 columns, and forgets a last block that is not full."""
    columns = len(x) if len(x) <= 256 else len(x) // 256 * 256
    return w[:, :columns] @ x[:columns]


def faulty_gather_rows_grad(dy, x, rows):
    """A row that is listed twice gets only one of its gradients."""
    dx = np.zeros_like(x)
    dx[rows] += dy
    return dx
