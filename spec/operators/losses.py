"""Losses."""

from typing import Literal

from opsem.spec import (
    Bool,
    Indices,
    Int,
    Real,
    Tensor,
    count,
    for_all,
    implies,
    numel,
    operator,
    require,
    sum_over,
    tensor,
    where,
)
from opsem.spec.operators.softmax import log_softmax


@operator
def mse(x: Tensor, target: Tensor) -> Tensor:
    """The mean of the squared differences.

    It is the usual loss for regression.

    Args:
        x: the predictions.
        target: the values that they should have.

    Returns:
        out: the loss, as a tensor of rank 0.

    Example:
        mse(x=[[1, 2], [3, 4]], target=[[1, 0], [4, 5]])
    """
    require(x.shape == target.shape, "the shapes are equal")
    return sum_over(x.shape, lambda i: (x[i] - target[i]) ** 2) / numel(x.shape)


@operator
def cross_entropy(
    logits: Tensor,
    labels: Indices,
    *,
    ignore_index: Int | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """logsumexp(row) - row[label] for each row. A row whose label is ignore_index has no loss and is not counted.

    It is the usual loss for classifiers and language models.

    Args:
        logits: the scores before any softmax, as [rows, classes].
        labels: the right class of each row.
        ignore_index: the label of rows to leave out, such as padding.
        reduction: whether to average the losses of the rows that count, add them up, or give each.

    Returns:
        out: the loss, or with reduction="none" the loss of each row.

    Example:
        cross_entropy(logits=[[2, 0, -1], [1, 1, 1], [0, 3, 1]], labels=[0, -100, 2], ignore_index=-100)
    """
    n, classes = logits.dims(2)
    require(classes >= 1, "there is a class")
    require(labels.shape == [n], "one label for each row")

    def counts(r: Int) -> Bool | bool:
        return True if ignore_index is None else labels[r] != ignore_index

    require(for_all(n, lambda r: implies(counts(r), (0 <= labels[r]) & (labels[r] < classes))), "each label is a class")
    scores = log_softmax(logits, 1)

    def loss(r: Int) -> Real:
        return where(counts(r), -scores[r, labels[r]], 0)

    if reduction == "none":
        return tensor([n], lambda i: loss(i[0]))
    return sum_over(n, loss) / count(n, counts) if reduction == "mean" else sum_over(n, loss)


mse_grad, cross_entropy_grad = mse.gradient, cross_entropy.gradient
