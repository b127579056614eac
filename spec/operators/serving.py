"""Attention over sequences of different lengths, which lie end to end or in the pages of a cache."""

from collections.abc import Callable

from opsem.spec import (
    Index,
    Indices,
    Int,
    Nat,
    Real,
    Tensor,
    entries_of,
    exp,
    for_all,
    implies,
    join,
    max_over,
    maximum,
    minimum,
    nth,
    occurrences,
    operator,
    require,
    sqrt,
    sum_over,
    tanh,
    tensor,
    where,
)
from opsem.spec.theory.segments import cumulative_lengths, sequence_at


def _require_heads(q: Tensor, k: Tensor, v: Tensor, softcap: Real) -> Int:
    """How many heads of q share each head of the keys."""
    require(k.shape[-1] == q.shape[-1], "a key is as wide as a query")
    require(v.shape[:-1] == k.shape[:-1], "one value for each key")
    require(k.shape[-2] >= 1, "the keys have a head")
    require(q.shape[-2] % k.shape[-2] == 0, "the heads of the keys divide those of q")
    require(softcap >= 0, "the soft cap is not negative")
    return q.shape[-2] // k.shape[-2]


def _score(q: Tensor, i: Index, key: Callable[[Int], Real], scale: Real | None, softcap: Real) -> Real:
    width = q.shape[2]
    score = sum_over(width, lambda c: q[i[0], i[1], c] * key(c))
    score *= 1 / sqrt(maximum(width, 1)) if scale is None else scale
    return where(softcap > 0, softcap * tanh(score / softcap), score)


def _attended(first: Int, stop: Int, score: Callable[[Int], Real], value: Callable[[Int], Real]) -> Real:
    """The mean of the values from first up to stop, weighted by the softmax of their scores. That of none is 0."""
    seen = stop - first
    peak = max_over(seen, lambda j: score(first + j))
    mass = sum_over(seen, lambda j: exp(score(first + j) - peak))
    return where(seen >= 1, sum_over(seen, lambda j: exp(score(first + j) - peak) / mass * value(first + j)), 0)


@operator
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Indices,
    cu_seqlens_k: Indices,
    causal: bool,
    *,
    scale: Real | None = None,
    window: Nat = 0,
    softcap: Real = 0.0,
) -> Tensor:
    """Attention within each of the sequences that lie end to end in q, k and v.

    It runs a batch with no padding. A sequence's last query is at the position of its last key, and a query that sees
    no key gives zeros. Each head of k and v serves a group of consecutive heads of q.

    Args:
        q: the queries, as [tokens, heads, width].
        k: the keys, as [tokens, groups, width].
        v: the values, as [tokens, groups, value width].
        cu_seqlens_q: where each sequence starts in q, and then where the last ends.
        cu_seqlens_k: the same for k and v.
        causal: whether a query is kept from seeing later keys.
        scale: the factor of each score. None means 1/√width.
        window: if it is not 0, a query sees only the keys that are less than this many positions away.
            FlashAttention's window_size is (window - 1, window - 1).
        softcap: if it is not 0, each scaled score s becomes softcap · tanh(s / softcap).

    Returns:
        out: for each query and head, the weighted mean of the values that it sees.

    Example:
        varlen_attention(q=[[[1]], [[2]], [[1]]], k=[[[1]], [[2]], [[-1]], [[1]], [[2]]],
                         v=[[[1]], [[2]], [[10]], [[20]], [[30]]],
                         cu_seqlens_q=[0, 2, 3], cu_seqlens_k=[0, 2, 5], causal=True)
    """
    (queries, heads, _), (keys, _, _), (_, _, width) = q.dims(3), k.dims(3), v.dims(3)
    group = _require_heads(q, k, v, softcap)
    starts = cumulative_lengths(cu_seqlens_q, queries, "cu_seqlens_q rises from 0 to the number of queries")
    cumulative_lengths(cu_seqlens_k, keys, "cu_seqlens_k rises from 0 to the number of keys")
    require(cu_seqlens_k.shape == cu_seqlens_q.shape, "q and k have the same number of sequences")

    def element(i: Index) -> Real:
        b, head = sequence_at(starts, i[0]), i[1] // group
        first, stop = cu_seqlens_k[b], cu_seqlens_k[b + 1]
        own = stop - (cu_seqlens_q[b + 1] - i[0])
        return _attended(
            where(window > 0, maximum(first, own - window + 1), first),
            own + 1 if causal else where(window > 0, minimum(stop, own + window), stop),
            lambda j: _score(q, i, lambda c: k[j, head, c], scale, softcap),
            lambda j: v[j, head, i[2]],
        )

    return tensor([queries, heads, width], element)


@operator
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Indices,
    seq_lens: Indices,
    *,
    scale: Real | None = None,
    window: Nat = 0,
    softcap: Real = 0.0,
) -> Tensor:
    """Attention of one query for each sequence, to keys and values that lie in the pages of a cache.

    It is a step of decoding. Sequences may share pages, and an empty one gives zeros. The rest of a last page and of a
    row of the table may hold anything. Each head of the caches serves a group of consecutive heads of q.

    Args:
        q: the queries, as [sequences, heads, width].
        k_cache: the keys, as [pages, page size, groups, width].
        v_cache: the values, as [pages, page size, groups, value width].
        block_table: for each sequence, its pages in order.
        seq_lens: how many tokens each sequence has, with that of its query.
        scale: the factor of each score. None means 1/√width.
        window: if it is not 0, a query sees only this many tokens, the last of its sequence.
        softcap: if it is not 0, each scaled score s becomes softcap · tanh(s / softcap).

    Returns:
        out: for each sequence and head, the weighted mean of the values that it sees.

    Example:
        paged_attention(q=[[[1]], [[2]]], k_cache=[[[[1]], [[2]]], [[[-1]], [[1]]], [[[2]], [[1]]]],
                        v_cache=[[[[1]], [[2]]], [[[10]], [[20]]], [[[100]], [[200]]]],
                        block_table=[[2, 0], [1, -1]], seq_lens=[3, 2])
    """
    (batch, heads, _), (pages, size, _, _), (_, _, _, width) = q.dims(3), k_cache.dims(4), v_cache.dims(4)
    group = _require_heads(q, k_cache, v_cache, softcap)
    rows, columns = block_table.dims(2)
    require((rows == batch) & (seq_lens.shape == [batch]), "a row of the table and a length for each query")
    require((pages >= 1) & (size >= 1), "the cache has a slot")
    require((0 <= seq_lens) & (seq_lens <= columns * size), "each sequence fits its row of the table")
    require(
        for_all(
            block_table.shape,
            lambda i: implies(i[1] * size < seq_lens[i[0]], (0 <= block_table[i]) & (block_table[i] < pages)),
        ),
        "each page that is in use is in the cache",
    )

    def element(i: Index) -> Real:
        def cached(cache: Tensor, j: Int, c: Int) -> Real:
            return cache[block_table[i[0], j // size], j % size, i[1] // group, c]

        return _attended(
            where(window > 0, maximum(0, seq_lens[i[0]] - window), 0),
            seq_lens[i[0]],
            lambda j: _score(q, i, lambda c: cached(k_cache, j, c), scale, softcap),
            lambda j: cached(v_cache, j, i[2]),
        )

    return tensor([batch, heads, width], element)


@operator
def write_paged_cache(cache: Tensor, x: Tensor, slots: Indices) -> Tensor:
    """A copy of a paged cache with each row of x in its slot.

    It stores the keys, or the values, of new tokens. Slot s is place s % page size of page s // page size.

    Args:
        cache: the cache before the write, as [pages, page size, ...].
        x: a row for each token, as [tokens, ...].
        slots: the slot of each token, or -1 for padding, which is not written.

    Returns:
        out: the cache after the write.

    Example:
        write_paged_cache(cache=[[1, 2], [3, 4], [5, 6]], x=[10, 20, 30], slots=[5, -1, 0])
    """
    ids = entries_of(slots)
    require((cache.rank >= 2) & (x.shape == join(ids.len, cache.shape[2:])), "for each slot, x has a row that fits it")
    size = cache.shape[1]
    require((-1 <= slots) & (slots < cache.shape[0] * size), "each slot is -1 or in the cache")
    require(
        for_all(ids.len, lambda t: for_all(t, lambda u: (slots[t] == -1) | (slots[t] != slots[u]))),
        "no slot is written twice",
    )

    def element(i: Index) -> Real:
        slot = i[0] * size + i[1]
        return where(occurrences(ids, slot, ids.len) >= 1, x[join(nth(ids, slot, 0), i[2:])], cache[i])

    return tensor(cache.shape, element)
