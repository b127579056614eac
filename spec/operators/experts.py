"""A mixture of experts: choosing them, and applying each to its own tokens."""

from opsem.spec import (
    Bool,
    Index,
    Indices,
    Int,
    Real,
    Tensor,
    count,
    max_over,
    operator,
    require,
    segment_of,
    sum_over,
    tensor,
    where,
)
from opsem.spec.operators.softmax import softmax
from opsem.spec.theory.segments import segments_of


@operator
def topk_routing(logits: Tensor, k: Int, renormalize: bool) -> tuple[Tensor, Indices]:
    """For each token, the k largest of the softmax of its logits, and the experts that they belong to.

    It is the router of a mixture of experts. Of experts that tie the first comes first, though a check leaves that
    order open, as it does any that rounding could change.

    Args:
        logits: the router's scores, as [tokens, experts].
        k: how many experts each token goes to.
        renormalize: whether a token's k weights are scaled to sum to 1.

    Returns:
        weights: the weights of each token's experts, largest first.
        ids: those experts.

    Example:
        topk_routing(logits=[[1, 3, 0, 2], [2, 0, 4, 1]], k=2, renormalize=True)
    """
    tokens, experts = logits.dims(2)
    require((1 <= k) & (k <= experts), "k is between 1 and the number of experts")
    p = softmax(logits, 1)

    def place(i: Index) -> Int:
        def is_ahead(e: Int) -> Bool:
            return ((e < i[1]) & ~(p[i[0], e] < p[i])) | ((e > i[1]) & (p[i] < p[i[0], e]))

        return count(experts, is_ahead)

    places = tensor(logits.shape, place)
    ids = tensor([tokens, k], lambda i: max_over(experts, lambda e: where(places[i[0], e] == i[1], e, 0)))

    def weight(i: Index) -> Real:
        own = p[i[0], ids[i]]
        return own / sum_over(k, lambda j: p[i[0], ids[i[0], j]]) if renormalize else own

    return tensor(ids.shape, weight), ids


@operator
def grouped_matmul(x: Tensor, w: Tensor, group_sizes: Indices) -> Tensor:
    """Each group of consecutive rows of x times its own matrix of w.

    It applies each expert to its tokens, once those are sorted by expert.

    Args:
        x: the tokens, as [rows, inputs].
        w: a matrix for each group, as [groups, inputs, outputs].
        group_sizes: how many rows each group has, which may be 0.

    Returns:
        out: each row times the matrix of its group.

    Example:
        grouped_matmul(x=[[1, 2], [3, 4], [5, 6]], w=[[[1], [1]], [[10], [10]], [[100], [100]]], group_sizes=[2, 0, 1])
    """
    (rows, inputs), (groups, _, outputs) = x.dims(2), w.dims(3)
    require(w.shape[1] == inputs, "x has a column for each row of a matrix")
    require(group_sizes.shape == [groups], "one size for each matrix")
    sizes = segments_of(group_sizes, rows, "the sizes add up to the number of rows")
    return tensor(
        [rows, outputs], lambda i: sum_over(inputs, lambda c: x[i[0], c] * w[segment_of(sizes, i[0]), c, i[1]])
    )


grouped_matmul_grad = grouped_matmul.gradient
