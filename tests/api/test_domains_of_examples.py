"""What an example has only by chance does not narrow a check, and a right kernel still passes."""

from itertools import pairwise

import numpy as np
import pytest

import opsem
from opsem.frontends.torch import from_example

torch = pytest.importorskip("torch")
randn, tensor = torch.randn, torch.tensor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def account(reference, *example):
    return "\n".join(from_example(reference, example, {}).account()) + "\n"


def failing_arguments(reference, kernel, *example, max_size=12):
    options = {"effort": "quick", "max_size": max_size, "layouts": ["contiguous"], "max_failures": 1, "save": None}
    report = opsem.check(reference, kernel, example=example, raise_exception=False, **options)
    assert report.status == "failed" and report.failures[0].kind == "wrong value", report
    return report.failures[0].args


def attention(q, k, v, cu_q, cu_k):
    out = torch.zeros_like(q)
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        hidden = torch.ones(b - a, d - c).triu(d - c - (b - a) + 1).bool()
        out[a:b] = (q[a:b] @ k[c:d].T).masked_fill(hidden, -torch.inf).softmax(-1) @ v[c:d]
    return out


def test_equal_offsets_vary_apart_unless_they_share_their_longest():
    example = randn(9, 4), randn(9, 4), randn(9, 4), tensor([0, 2, 7, 9]), tensor([0, 2, 7, 9])
    found = account(attention, *example)
    assert (
        "q[a, b], k[c, b], v[c, b]" in found
        and "add up to c, some of them empty, no shorter than those of cu_q" in found
    )
    found = account(lambda q, k, v, cu_q, cu_k, max_seqlen: attention(q, k, v, cu_q, cu_k), *example, 5)
    assert "as in cu_q" in found


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap > 0 else x


def windowed(x, window):
    behind = torch.arange(len(x))[:, None] - torch.arange(len(x))
    return ((behind >= 0) & ((behind <= window) | (window < 0))).to(x.dtype) @ x


@pytest.mark.parametrize(
    ("reference", "value", "shown"),
    [
        (capped, 30.0, "cap=30.0 or 15.0 or 0.0)"),
        (capped, -1.0, "cap=-1.0 or -0.5 or 1.0)"),
        (lambda x, t: x / (t or 1.0), 2.0, "t=2.0 or 1.0 or 0.0)"),
        (lambda x, eps: x / (x.abs() + eps), 0.5, "eps=0.5 or 0.25)"),
        (windowed, 2, "window or -1)"),
        (lambda x, n: x.roll(n, 0), 2, ", n)"),
        (lambda x, n: x[n], 2, ", n)"),
    ],
)
def test_an_off_value_is_tried_only_where_the_reference_has_one(reference, value, shown):
    assert shown in account(reference, randn(5, 4), value)


def test_a_limit_that_is_off_in_the_example_is_switched_on():
    assert failing_arguments(windowed, lambda x, window: windowed(x, -1), randn(5, 4), -1)[1] >= 0


def routed(x, ids):
    return sum(x * (ids == e) * (e + 1) for e in range(8))


@pytest.mark.parametrize(
    ("reference", "integers", "shown"),
    [
        (lambda x, packed: x * (packed >> 4 & 15), tensor([3, 90, 17], dtype=torch.int8), "from -128 to 127\n"),
        (lambda x, positions: x * positions.cos(), tensor([3, 40, 17]), "from 0 to 32768\n"),
        (lambda x, y: x * y.sqrt(), tensor([3, 40, 17]), "from 0 to 32768\n"),
        (lambda x, y: x * y.clamp(max=50), tensor([3, 40, 17]), "from -32769 to 32768\n"),
        (lambda x, y: y.div(-1, rounding_mode="trunc"), tensor([3, 40, 17]).int(), "from -2147483647\n"),
        (routed, tensor([0, 5, 2]), "indices below 8, or -1\n"),
    ],
)
def test_the_range_of_integers(reference, integers, shown):
    assert shown in account(reference, randn(3), integers)


TOKENS = tensor([[1, 5, 7], [5, 2, 8]])


def summed(x, idx):
    return torch.zeros_like(x).index_add(0, idx, x)


def truncated(x, lengths, max_tokens):
    return (x * (torch.arange(x.shape[1]) < lengths.clamp(max=max_tokens)[:, None])).sum(1)


def rotary(x, cos):
    return torch.cat([x[:, : cos.shape[1]] * cos, x[:, cos.shape[1] :]], 1)


@pytest.mark.parametrize(
    ("reference", "example", "shown"),
    [
        (lambda x, i, y: x.scatter_add(1, i, y), (randn(2, 9), TOKENS, randn(2, 3)), "i: indices below"),
        (lambda x, i, y: x.scatter_add_(1, i, y), (randn(2, 9), TOKENS, randn(2, 3)), "i: indices below"),
        (lambda x, i, y: x.scatter(1, i, y), (randn(2, 9), TOKENS, randn(2, 3)), "distinct in each row"),
        (summed, (randn(4), tensor([2, 0, 3, 1])), "idx: indices below"),
        (summed, (randn(4), tensor([0, 0, 1, 3])), "idx: indices below"),
        (summed, (randn(6), tensor([0, 0, 1, 2, 2, 5])), "idx: sorted indices"),
        (lambda x, i: x.index_copy(0, i, x), (randn(4), tensor([2, 0, 3, 1])), "i: distinct slots"),
        (truncated, (randn(3, 30), tensor([3, 9, 5]), 10), "lengths from 0 to b\n"),
        (rotary, (randn(5, 8), randn(5, 8)), "(x[a..., b], cos[a..., c])"),
    ],
)
def test_a_coincidence_is_no_requirement(reference, example, shown):
    assert shown in account(reference, *example)


def paged(q, cache, indptr, pages, last_page_lens):
    out = []
    for b in range(len(q)):
        own = cache[pages[indptr[b] : indptr[b + 1]]]
        keys = own.flatten(0, 1)[: (len(own) - 1) * cache.shape[1] + int(last_page_lens[b])]
        out.append((keys @ q[b]).softmax(0) @ keys)
    return torch.stack(out)


def decayed(x, weight, cache_lens):
    return x * weight / (1 + cache_lens[:, None])


def chunk_states(cache, states, table, lengths, chunk_size):
    for b, n in enumerate(lengths.tolist()):
        for c, start in enumerate(range(0, n, chunk_size)):
            cache[table[b, c]] = states[b, min(start + chunk_size, n) - 1]


def partitions(parts, lengths, size):
    return torch.stack([parts[b, : -(-n // size)].sum() for b, n in enumerate(lengths.tolist())])


def positioned(x, table, cu_seqlens):
    return torch.cat([x[a:b] * table[: b - a] for a, b in pairwise(cu_seqlens.tolist())])


def flat_rotary(positions, query, head_size, cache):
    heads = query.view(positions.shape[-1], -1, head_size)
    return torch.cat([heads[..., : cache.shape[1]] * cache[positions, None], heads[..., cache.shape[1] :]], -1)


def sectioned(positions, cache, sections):
    cos, sin = cache[positions].chunk(2, -1)
    return torch.cat([part[k] for k, part in enumerate((cos * sin).split(sections, -1))], -1)


def unpermuted(rows, order, weights):
    return (rows[order].view(*weights.shape, -1) * weights[..., None]).sum(1)


def fused(qkv, heads, kv_heads, head_dim):
    return qkv.split([heads * head_dim, kv_heads * head_dim, kv_heads * head_dim], -1)


def one_each(n):
    return torch.ones(n, dtype=torch.int32)


TABLE = torch.arange(12).view(3, 4)


@pytest.mark.parametrize(
    ("reference", "example", "lines"),
    [
        (
            paged,
            (randn(3, 4), randn(9, 1, 4), tensor([0, 2, 3, 7]), torch.arange(7), one_each(3)),
            ["cache[c, d, b]", "last_page_lens: lengths from 0 to d\n"],
        ),
        (decayed, (randn(3, 8), randn(8), tensor([2, 5, 1])), ["cache_lens: integers from 0"]),
        (lambda x, s, g: x * s[g], (randn(3, 16), randn(4), torch.arange(16) // 4), ["g: sorted indices below"]),
        (
            chunk_states,
            (randn(20, 2), randn(3, 16, 2), TABLE, tensor([16, 8, 12]), 4),
            ["with d <= chunk_size * e\n", "lengths: lengths from 0 to d\n", "table: distinct slots"],
        ),
        (partitions, (randn(3, 4), tensor([10, 50, 33]), 16), ["lengths from 0 to size * b\n"]),
        (
            positioned,
            (randn(14, 2), randn(8, 2), tensor([0, 5, 11, 14])),
            ["table[c, b], cu_seqlens[d + 1]) with a <= c\n"],
        ),
        (lambda x, table, at: x * table[at : at + len(x)], (randn(6), randn(32), 4), ["with at + a <= b\n"]),
        (
            attention,
            (randn(3, 4), randn(9, 4), randn(9, 4), torch.arange(4), tensor([0, 2, 7, 9])),
            ["q[a, b], k[c, b], v[c, b], cu_q[d + 1]"],
        ),
        (
            flat_rotary,
            (tensor([3, 9, 0]), randn(3, 32), 8, randn(20, 8)),
            ["positions[a], query[a, b], head_size, cache[c, d])", "d <= head_size", "b % head_size == 0"],
        ),
        (
            sectioned,
            (TABLE, randn(20, 8), [1, 2, 1]),
            ["positions[3, a], cache[b, c], sections[3]) with c == 2 * sec"],
        ),
        (
            fused,
            (randn(5, 96), 4, 4, 8),
            ["heads, kv_heads, head_dim)", "b == head_dim * heads + 2 * head_dim * kv_heads"],
        ),
        (
            positioned,
            (randn(1, 2), randn(8, 2), tensor([0, 1])),
            ["cu_seqlens: the offsets of sequences that add up to a"],
        ),
        (lambda x, w, lens: x * w.repeat_interleave(lens), (randn(8), randn(1), tensor([8])), ["lens: the counts"]),
        (unpermuted, (randn(12, 8), torch.arange(12).flip(0), randn(6, 2)), ["weights[d, e]) with c == d * e\n"]),
    ],
)
def test_the_sizes_that_integers_need(reference, example, lines):
    found = account(reference, *example)
    assert all(line in found for line in lines), found


def block_scaled(a, b, a_scales, b_scales):
    b_scales = b_scales.repeat_interleave(32, 0)[: len(b)]
    a = a * a_scales.repeat_interleave(32, 1)[:, : a.shape[1]]
    return a @ (b * b_scales.repeat_interleave(32, 1)[:, : b.shape[1]]).T


@pytest.mark.parametrize("blocks", [1, 2, 6], ids=["one block", "two", "too large to probe as it is"])
def test_a_last_block_may_be_short(blocks):
    n = 32 * blocks
    found = account(block_scaled, randn(n, n), randn(n, n), randn(n, blocks), randn(blocks, blocks))
    assert "a[c, d], b[e, d], a_scales[c, f], b_scales[g, f]" in found
    assert sorted(found.split("\n")[0].split(" with ")[1].split(", ")) == ["f == (d + 31) // 32", "g == (e + 31) // 32"]


def test_a_mask_of_blocks_follows_each_of_its_axes():
    def reference(q, k, mask, block_size):
        return q @ k.T * mask.repeat_interleave(block_size, 0).repeat_interleave(block_size, 1)[: len(q), : len(k)]

    found = account(reference, randn(32, 8), randn(32, 8), randn(4, 4), 8)
    assert "(q[a, b], k[c, b], mask[d, e], block_size)" in found and found.count(" - 1) // block_size") == 2


def alibi(q, k):
    return (q @ k.T + torch.arange(len(k)) + torch.full((len(q), len(q)), -torch.inf).triu(1)).softmax(-1) @ k


def test_one_query_is_tried_against_many_keys_but_no_operand_of_a_sum_is_made_1():
    assert "(q[a, b], k[c, b]) with a == 1 or a == c\n" in account(alibi, randn(6, 4), randn(6, 4))
    found = account(lambda q, k: (q @ k.T + torch.ones(len(q), len(q)).tril().log()).softmax(-1) @ k, *randn(2, 6, 4))
    assert "(q[a, b], k[a, b])\n" in found
    assert "(x[a..., b], y[a..., b])\n" in account(lambda x, y: x + y, randn(6, 4), randn(6, 4))
    found = account(lambda q, k, bias: (q @ k.T + bias).softmax(-1) @ k, randn(6, 4), randn(6, 4), randn(6, 6))
    assert "(q[a..., b], k[c, b], bias[a..., c])\n" in found


def split(x, causal, num_splits, block_n, stride):
    return x.cumsum(-1) if causal else x


def test_flags_and_tuning_integers_vary_and_other_ignored_ones_stay():
    found = account(split, randn(4, 6), 1, 4, 32, 24)
    assert (
        "causal=1 or 0, num_splits, block_n, stride=24) with num_splits in (1, 2, 4, 8), block_n in (16, 32, 64)"
        in found
    )
    assert "causal=0 or 1" in account(split, randn(4, 6), 0, 4, 32, 24)
    assert "(x[a, b], diagonal)" in account(lambda x, diagonal: x.triu(diagonal), randn(4, 6), 1)

    def kernel(x, causal, num_splits, block_n, stride):
        assert block_n > 16
        return split(x, causal or num_splits == 1, num_splits, block_n, stride)

    assert failing_arguments(split, kernel, randn(4, 6), 1, 4, 32, 24)[1:3] == (0, 1)


def test_a_sum_has_no_terms_only_where_the_reference_makes_sense_of_that():
    assert "varied: a, b, down to 0\n" in account(torch.nn.functional.linear, randn(2, 4), randn(3, 4), randn(3))
    assert "varied: a, down to 0\n" in account(torch.conv1d, randn(2, 4, 9), randn(6, 4, 3), randn(6))


def test_a_scale_for_each_block_is_found_in_a_large_example():
    def dequantised(x, s):
        return x * s.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(x), : x.shape[1]]

    assert "c == (a + 127) // 128, d == (b + 127) // 128" in account(
        dequantised, torch.randn(512, 384), torch.rand(4, 3)
    )


def test_a_capacity_is_not_taken_for_the_longest_sequence():
    def places(counts, max_len):
        return torch.arange(max_len).narrow(0, 0, int(counts.sum()))

    assert "the longest" not in account(places, torch.tensor([4, 2, 3]), 16)


def test_an_integer_that_is_compared_with_labels_is_no_flag():
    def kept(x, labels, ignore_index):
        return x * (labels != ignore_index)

    assert "ignore_index)" in account(kept, torch.randn(4), torch.tensor([0, 5, 7, 0]), 0)


def test_a_list_of_block_sizes_varies_item_by_item():
    def dequantized(w, scales, block_size):
        rows, columns = block_size
        return w * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(w), : w.shape[1]]

    def square(w, scales, block_size):
        assert type(block_size) is list
        rows, columns = (torch.arange(n) // block_size[0] for n in w.shape)
        return w * scales[rows][:, columns.clamp(max=scales.shape[1] - 1)]

    _, _, rows, columns = failing_arguments(dequantized, square, randn(8, 8), randn(2, 2), [4, 4])
    assert rows != columns


def test_several_axes_are_no_sizes():
    def total(x, dims):
        return x.sum(dims)

    assert "total(x[a, b, c], dims_0=1 or -2 or 0, dims_1=2)" in account(total, randn(2, 6, 8), [1, 2])
    assert failing_arguments(total, lambda x, dims: x.sum(dims) * (dims[0] > 0), randn(2, 6, 8), (1, 2))[1] <= 0


def gathered(cache, table, cu_seqlens):
    return torch.cat([cache[pages].flatten(0, 1)[:n] for pages, n in zip(table, cu_seqlens.diff(), strict=True)])


def loses_full_pages(cache, table, cu_seqlens):
    is_full = cu_seqlens.diff() % cache.shape[1] == 0
    return gathered(cache, table, cu_seqlens) * ~is_full.repeat_interleave(cu_seqlens.diff())[:, None]


def test_offsets_that_fit_no_axis_vary_as_their_lengths():
    example = randn(10, 4, 8), tensor([[1, 5, 7], [2, 0, 3]]), tensor([0, 7, 17])
    assert "cu_seqlens_diff: lengths from 0 to e * b" in account(gathered, *example)
    cache, _, lengths = failing_arguments(gathered, loses_full_pages, *example)
    assert cache.shape[1] in lengths


def test_ids_of_segments_go_on_rising():
    def totals(x, seq_idx):
        return ((seq_idx[:, None] == seq_idx).tril() * x).sum(-1)

    def looks_back_by_4(x, seq_idx):
        assert (seq_idx.diff() >= 0).all()
        return ((seq_idx[:, None] == seq_idx).tril().triu(-4 if seq_idx[-1:].sum() > 1 else -len(x)) * x).sum(-1)

    example = randn(8), tensor([0, 0, 0, 1, 1, 2, 2, 2])
    assert "seq_idx_diff: integers from 0 to 1" in account(totals, *example)
    _, steps = failing_arguments(totals, looks_back_by_4, *example, max_size=40)
    assert steps.sum() > 1 and np.bincount(steps.cumsum()).max() > 5


def test_a_table_is_not_tied_to_the_sequences_that_choose_from_it():
    def adapted(x, w, counts, adapters):
        return torch.cat([part @ w[k] for part, k in zip(x.split(counts.tolist()), adapters, strict=False)])

    found = account(adapted, randn(10, 5), randn(3, 5, 4), tensor([3, 5, 2]), tensor([2, 0, 0]))
    assert "w[c, b, d], counts[e], adapters[e]" in found


def test_fields_that_are_taken_by_number_stay_as_many():
    assert "kv[a, 2, b]" in account(lambda kv: kv[:, 0] * kv[:, 1], randn(5, 2, 8))


def test_bounds_of_slices_get_no_sentinel():
    def heads(x, row_starts):
        return torch.stack([row[start:].sum() for row, start in zip(x, row_starts, strict=True)])

    assert "or -1" not in account(heads, randn(3, 8), tensor([2, 0, 5]))


def test_padding_is_a_sentinel_though_a_row_of_it_gives_nan():
    def sparse_attention(q, kv, indices):
        keys = kv[indices.clamp(min=0), 0]
        return (keys @ q[..., None]).squeeze(-1).masked_fill(indices < 0, -torch.inf).softmax(-1)[:, None] @ keys

    found = account(sparse_attention, randn(2, 4), randn(9, 1, 4), tensor([[3, 7, -1], [0, 8, 4]]))
    assert "indices: indices below c, or -1" in found and "kv[c, 1, b]" in found


def test_lengths_go_past_a_clamp_if_the_example_does():
    def recent(cache, steps):
        return (cache * (torch.arange(cache.shape[1]) < steps[:, None])).sum(-1)

    assert "steps: lengths from 0 to 3 * b" in account(recent, randn(2, 16), tensor([21, 7]))
    assert "steps: lengths from 0 to b" in account(recent, randn(2, 16), tensor([11, 7]))


def test_indices_that_add_up_to_a_size_are_no_counts():
    assert "row_indices: indices below a" in account(
        lambda table, row_indices: table[row_indices], randn(2, 3), tensor([0, 1, 0, 0, 1])
    )


def test_packed_values_have_a_scale_for_each_block():
    def dequantized(packed, absmax, blocksize):
        values = torch.stack([packed >> 4, packed & 15], 1).flatten()
        return values * absmax.repeat_interleave(blocksize)[: len(values)]

    found = account(dequantized, torch.randint(256, (128,), dtype=torch.uint8), randn(8), 32)
    assert "b == (blocksize + 2 * a - 1) // blocksize" in found


def test_free_integers_meet_the_sizes_that_they_are_compared_with():
    def is_local(x, target, first, slack=0):
        return x * ((target >= first) & (target < first + len(x) + slack))

    example = randn(6), tensor([3, 45, 31, 59, 0, 33]), 30
    x, target, first = failing_arguments(is_local, lambda *args: is_local(*args, slack=1), *example)
    assert first + len(x) in target


def test_a_flag_gets_each_constant_that_it_is_compared_with():
    def clipped(x, bits):
        return x if bits == 0 else x.clamp(-8, 7) if bits == 4 else x.sign()

    assert "bits=0 or 1 or 4" in account(clipped, randn(4, 8), 0)


def test_a_sliding_window_leaves_lengths_within_their_pages():
    def recent(k_cache, v_cache, table, lengths, window):
        width = k_cache.shape[2]
        rows = [
            [cache[pages].reshape(-1, width)[max(0, n - window) : n] for cache in (k_cache, v_cache)]
            for pages, n in zip(table, lengths.tolist(), strict=True)
        ]
        return torch.stack([k.sum(-1) @ v[: len(k)] for k, v in rows])

    found = account(recent, randn(7, 4, 8), randn(7, 4, 8), tensor([[1, 5, 6], [2, 0, 3]]), tensor([7, 10]), 5)
    assert "v_cache[a, b, c]" in found and "lengths: lengths from 0 to e * b" in found


def test_random_rows_from_a_large_table_are_not_taken_to_be_distinct():
    positions = tensor([[3, 90, 41], [90, 7, 66]])
    assert "positions: indices below a" in account(lambda table, positions: table[positions], randn(99, 4), positions)


def test_a_failure_at_a_rank_that_only_another_axis_allows_is_explained():
    x, dim = failing_arguments(
        lambda x, dim: x.cumsum(dim), lambda x, dim: x.cumsum(dim) * (x.ndim > 1), randn(3, 4), 1
    )
    assert x.ndim == 1 and dim in (0, -1)


def test_a_reshape_does_not_take_a_wider_cache_for_a_longer_one():
    def scores(q, cache, pages):
        return (cache[pages].view(-1, q.shape[0])[:3] @ q).sum()

    assert "scores(q[a], cache[b, c, a], pages[d])" in account(scores, randn(8), randn(5, 5, 8), tensor([1, 4]))


def test_there_are_as_many_scores_as_experts():
    def routed(x, w, scores):
        best = scores.argmax(-1)
        return sum((best == e)[:, None] * (x @ w[e]) for e in range(len(w)))

    assert "w[c, b, d], scores[a, c]" in account(routed, randn(9, 5), randn(4, 5, 3), randn(9, 4))


def test_tensors_of_one_shape_have_as_many_groups():
    def read(state, b, c):
        b, c = (x.repeat_interleave(len(state) // len(x), 0) for x in (b, c))
        return (state + b) * c

    assert "with a % e == 0, a % f == 0, e == f" in account(read, randn(6, 5), randn(2, 5), randn(2, 5))


def test_a_fused_projection_may_have_three_counts_of_heads():
    def parts(qkv, heads_q, heads_k, heads_v, weight):
        width = len(weight)
        q, k, v = qkv.unflatten(1, (-1, width)).split([heads_q, heads_k, heads_v], 1)
        return q * weight, k * weight, v

    found = account(parts, randn(3, 40), 4, 2, 2, randn(5))
    assert "b == " in found and "not varied: the ranks\n" in found and ">=" not in found
