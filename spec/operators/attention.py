"""Attention, and the rotation that tells it of positions."""

import math
from typing import Literal

from opsem.spec import (
    Bool,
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
    sum_over,
    tensor,
    where,
)
from opsem.spec.operators.softmax import softmax
from opsem.spec.theory.broadcasting import bc_index

Alignment = Literal["start", "end"]


@operator
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, *, scale: Real | None = None, align: Alignment = "start"
) -> Tensor:
    """softmax(scale · q · kᵀ) · v over the last two axes. The scale is 1/√d unless it is given.

    Each query takes a weighted mean of the values. If causal, query i sees the keys up to i. With align="end" the
    last query sees the last key instead, as when decoding with a cache, and a query that sees no key gives zeros.
    """
    require((q.rank >= 2) & (k.rank == q.rank) & (v.rank == q.rank), "q, k and v have one rank, at least 2")
    require(k.shape[:-2] == q.shape[:-2], "q and k have the same batch axes")
    require(k.shape[-1] == q.shape[-1], "a key is as wide as a query")
    require(v.shape[:-1] == k.shape[:-1], "one value for each key")
    require(k.shape[-2] >= 1, "there is a key")
    last, keys, width = q.rank - 1, k.shape[-2], q.shape[-1]
    factor = 1 / sqrt(maximum(width, 1)) if scale is None else scale

    def sees(i: Index) -> Bool | bool:
        return i[-1] <= i[-2] + (keys - q.shape[-2] if align == "end" else 0) if causal else True

    def score(i: Index) -> Real:
        product = sum_over(width, lambda c: q[setd(i, last, c)] * k[setd(setd(i, last, c), last - 1, i[-1])])
        return where(sees(i), factor * product, -math.inf) if causal else factor * product

    shares = softmax(tensor(setd(q.shape, last, keys), score), -1)
    weights = tensor(shares.shape, lambda i: where(sees(i), shares[i], 0)) if causal and align == "end" else shares
    return tensor(
        setd(q.shape, last, v.shape[-1]),
        lambda i: sum_over(keys, lambda s: weights[setd(i, last, s)] * v[setd(i, last - 1, s)]),
    )


@operator
def grouped_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, *, scale: Real | None = None, align: Alignment = "start"
) -> Tensor:
    """Attention in which each head of k and v serves a group of consecutive heads of q. Axis -3 counts the heads.

    It makes the cache of keys and values smaller.
    """
    require((q.rank >= 3) & (k.rank == q.rank) & (v.rank == q.rank), "q, k and v have one rank, at least 3")
    a, heads, groups = q.rank - 3, q.shape[-3], k.shape[-3]
    require((groups >= 1) & (v.shape[-3] == groups), "k and v have the same heads, at least one")
    require(heads % groups == 0, "the heads of k divide those of q")

    def shared(x: Tensor) -> Tensor:
        return tensor(setd(x.shape, a, heads), lambda i: x[setd(i, a, i[a] // (heads // groups))])

    return attention(q, shared(k), shared(v), causal, scale=scale, align=align)


@operator
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each entry in the first half of the last axis, and its partner in the second, rotated as a pair.

    It is the rotary position embedding of queries and keys. The tables are half as wide as x, and their other
    axes broadcast to those of x.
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
