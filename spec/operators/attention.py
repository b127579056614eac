"""Attention, and the rotation that tells it of positions."""

from typing import Literal

from opsem.spec import (
    Index,
    Int,
    Real,
    Tensor,
    join,
    maximum,
    operator,
    require,
    setd,
    sqrt,
    stretches,
    tensor,
    where,
)
from opsem.spec.gradients import self_contained
from opsem.spec.operators.softmax import softmax
from opsem.spec.theory.batches import bmm, causal_softmax, repeat_each, transposed
from opsem.spec.theory.broadcasting import bc_index

type Alignment = Literal["start", "end"]


def _require_matching(q: Tensor, k: Tensor, v: Tensor, own: int) -> None:
    require((q.rank >= own) & (k.rank == q.rank) & (v.rank == q.rank), f"q, k and v have one rank, at least {own}")
    require(k.shape[:-own] == q.shape[:-own], "q and k have the same batch axes")
    require(k.shape[-1] == q.shape[-1], "a key is as wide as a query")
    require(v.shape[:-1] == k.shape[:-1], "one value for each key")
    require(k.shape[-2] >= 1, "there is a key")


@self_contained
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, *, scale: Real | None = None, align: Alignment = "start"
) -> Tensor:
    """softmax(scale · q · kᵀ) · v over the last two axes. The scale is 1/√d unless it is given.

    Each query takes a weighted mean of the values. If causal, query i sees the keys up to i. With align="end" the
    last query sees the last key instead, as when decoding with a cache, and a query that sees no key gives zeros.

    Args:
        q: the queries, as [..., queries, width]. The leading axes are batches and heads.
        k: the keys, as [..., keys, width].
        v: the values, as [..., keys, value width].
        causal: whether a query is kept from seeing later keys.
        scale: the factor of each score. None means 1/√width.
        align: under a causal mask, whether the first query and key line up, or the last.

    Returns:
        out: for each query, the weighted mean of the values that it sees.

    Example:
        attention(q=[[[1, 2], [2, 1], [1, 1]], [[2, 1], [1, -1], [1, 2]]],
                  k=[[[1, -1], [-1, 1], [2, 2]], [[1, 1], [2, -1], [-1, 2]]],
                  v=[[[1], [2], [3]], [[10], [20], [30]]], causal=True)
    """
    _require_matching(q, k, v, 2)
    scores = bmm(q, transposed(k)) * (1 / sqrt(maximum(q.shape[-1], 1)) if scale is None else scale)
    ahead = k.shape[-2] - q.shape[-2] if align == "end" else 0
    return bmm(causal_softmax(scores, ahead) if causal else softmax(scores, -1), v)


@self_contained
def grouped_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, *, scale: Real | None = None, align: Alignment = "start"
) -> Tensor:
    """Attention in which each head of k and v serves a group of consecutive heads of q. Axis -3 counts the heads.

    It makes the cache of keys and values smaller.

    Args:
        q: the queries, as [..., heads, queries, width].
        k: the keys, as [..., groups, keys, width].
        v: the values, as [..., groups, keys, value width].
        causal: whether a query is kept from seeing later keys.
        scale: the factor of each score. None means 1/√width.
        align: under a causal mask, whether the first query and key line up, or the last.

    Returns:
        out: for each head and query, the weighted mean of its group's values.

    Example:
        grouped_attention(q=[[[1, 2]], [[2, 1]], [[1, 1]], [[2, -1]]],
                          k=[[[1, -1], [-1, 1]], [[1, 1], [2, -1]]],
                          v=[[[1], [2]], [[10], [20]]], causal=False)
    """
    _require_matching(q, k, v, 3)
    heads, groups = q.shape[-3], k.shape[-3]
    require(groups >= 1, "k has a head")
    require(heads % groups == 0, "the heads of k divide those of q")

    k, v = (repeat_each(x, q.rank - 3, heads) for x in (k, v))
    return attention(q, k, v, causal, scale=scale, align=align)


@operator
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each element in the first half of the last axis, and its partner in the second, rotated as a pair.

    It is the rotary position embedding of queries and keys. The tables are half as wide as x, and their other
    axes broadcast to those of x.

    Args:
        x: the queries or keys, with the features on the last axis.
        cos: the cosine of each pair's angle.
        sin: the sine of each pair's angle.

    Returns:
        out: x, rotated.

    Example:
        rope(x=[[1, 2, 3, 4], [5, 6, 7, 8]], cos=[[0.6, 0.8], [-0.28, 0.28]], sin=[[0.8, 0.6], [0.96, 0.96]])
    """
    require((x.rank >= 1) & (cos.rank >= 1), "x and the tables have a last axis")
    require(sin.shape == cos.shape, "the tables have one shape")
    last, half = x.rank - 1, cos.shape[-1]
    require(x.shape[-1] == 2 * half, "the tables are half as wide as x")
    require(stretches(cos.shape[:-1], x.shape[:-1]), "the tables broadcast to x")

    def turned(i: Index, place: Int, partner: Real) -> Real:
        angle = join(bc_index(cos.shape[:-1], i[:-1]), place)
        return x[i] * cos[angle] + partner * sin[angle]

    return tensor(
        x.shape,
        lambda i: where(
            i[-1] < half,
            turned(i, i[-1], -x[setd(i, last, i[-1] + half)]),
            turned(i, i[-1] - half, x[setd(i, last, i[-1] - half)]),
        ),
    )


attention_grad, grouped_attention_grad, rope_grad = attention.gradient, grouped_attention.gradient, rope.gradient
