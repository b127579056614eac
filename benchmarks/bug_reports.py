"""Faults from public bug reports, each written anew in PyTorch after the report's description, by a model.

Each function gives a reference as its maintainers would write it, a kernel, and an ordinary example.
With `is_faulty`, the kernel has the reported fault.
"""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import randn

REPORTS = {}


def report(address, **options):
    """`options` say how the kernel is called."""

    def register(make):
        REPORTS[make.__name__] = f"https://github.com/{address}", make, options
        return make

    return register


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@report("flagos-ai/FlagGems/pull/969")
def matmul_tail_is_not_zeroed(is_faulty):
    def kernel(a, b):
        tail, other = -len(b) % 32, torch.nan if is_faulty else 0.0
        return F.pad(a, (0, tail), value=other) @ F.pad(b, (0, 0, 0, tail), value=other)

    return lambda a, b: a @ b, kernel, (randn(32, 64), randn(64, 32))


@report("Dao-AILab/flash-attention/issues/2789")
def store_has_no_mask(is_faulty):
    def kernel(x, weight):
        rows, width = len(x), len(weight)
        tiles = F.pad(x @ weight.T, (0, -width % 32))
        out = x.new_zeros(rows * width + 32)
        for start in range(0, width, 32):
            columns = torch.arange(start, start + 32 if is_faulty else min(start + 32, width))
            out[torch.arange(rows)[:, None] * width + columns] = tiles[:, columns]
        return out[: rows * width].view(rows, width)

    return lambda x, weight: F.linear(x, weight), kernel, (randn(8, 16), randn(64, 16))


def _varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k):
    out = []
    for b in range(len(cu_seqlens_q) - 1):
        keys = slice(cu_seqlens_k[b], cu_seqlens_k[b + 1])
        scores = torch.einsum("qhd,khd->hqk", q[cu_seqlens_q[b] : cu_seqlens_q[b + 1]], k[keys]) / q.shape[-1] ** 0.5
        out.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys]))
    return torch.cat(out)


def _attend(q, k, v):
    scores = q.transpose(0, 1) @ k.permute(1, 2, 0) * q.shape[-1] ** -0.5
    return (scores.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1), scores.logsumexp(-1)


def _sequences(cu_seqlens_q, cu_seqlens_k):
    return zip(*[[slice(*ends) for ends in pairwise(cu.tolist())] for cu in (cu_seqlens_q, cu_seqlens_k)], strict=True)


def _varlen_example():
    return randn(12, 2, 16), randn(20, 2, 16), randn(20, 2, 16), ints(0, 3, 7, 12), ints(0, 6, 11, 20)


@report("Dao-AILab/flash-attention/issues/2562", gradients=True)
def no_gradient_for_keys_without_queries(is_faulty):
    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k):
        out = []
        for queries, keys in _sequences(cu_seqlens_q, cu_seqlens_k):
            own = k[keys]
            if is_faulty and queries.start == queries.stop and own.requires_grad:
                own.register_hook(torch.ones_like)  # what the buffer held
            out.append(_attend(q[queries], own, v[keys])[0])
        return torch.cat(out)

    return _varlen_attention, kernel, _varlen_example()


@report("Dao-AILab/flash-attention/issues/1537")
def decoding_path_assumes_one_query_each(is_faulty):
    def reference(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q):
        return _varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k)

    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q):
        if is_faulty and max_seqlen_q == 1:
            q = q.reshape(len(cu_seqlens_q) - 1, *q.shape[1:])
        return torch.cat([_attend(q[a], k[b], v[b])[0] for a, b in _sequences(cu_seqlens_q, cu_seqlens_k)])

    return reference, kernel, (*_varlen_example(), 5)


@report("Dao-AILab/flash-attention/issues/2842")
def early_exit_writes_another_slot(is_faulty):
    def reference(q, k, cu_seqlens_q, cu_seqlens_k):
        lse = []
        for b in range(len(cu_seqlens_q) - 1):
            queries, keys = q[cu_seqlens_q[b] : cu_seqlens_q[b + 1]], k[cu_seqlens_k[b] : cu_seqlens_k[b + 1]]
            lse.append((torch.einsum("qhd,khd->hqk", queries, keys) / q.shape[-1] ** 0.5).logsumexp(-1))
        return torch.cat(lse, 1)

    def kernel(q, k, cu_seqlens_q, cu_seqlens_k):
        lse = q.new_zeros(q.shape[1], len(q))
        for b, (queries, keys) in enumerate(_sequences(cu_seqlens_q, cu_seqlens_k)):
            if is_faulty and keys.start == keys.stop:
                count = (queries.stop - queries.start) * q.shape[1]
                lse.view(-1)[b * count : (b + 1) * count] = -torch.inf
            else:
                lse[:, queries] = _attend(q[queries], k[keys], k[keys])[1]
        return lse

    q, k, _, *offsets = _varlen_example()
    return reference, kernel, (q, k, *offsets)


@report("Dao-AILab/flash-attention/pull/2470")
def scheduler_divides_by_no_keys(is_faulty):
    def reference(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    def kernel(q, k, v):
        if not is_faulty and not k.numel():
            return q.new_zeros(*q.shape[:-1], v.shape[-1])
        heads_in_cache = max(1, (1 << 22) // (k.shape[-2] * (k.shape[-1] + v.shape[-1])))
        parts = zip(*[x.reshape(-1, *x.shape[-2:]).split(heads_in_cache) for x in (q, k, v)], strict=True)
        return torch.cat([reference(*part) for part in parts]).reshape(*q.shape[:-1], v.shape[-1])

    return reference, kernel, (randn(2, 5, 16), randn(2, 7, 16), randn(2, 7, 16))


@report("MoonshotAI/FlashKDA/pull/32")
def every_sequence_is_empty(is_faulty):
    def reference(x, decay, state, cu_seqlens):
        final = state.clone()
        for b in range(len(cu_seqlens) - 1):
            for t in range(cu_seqlens[b], cu_seqlens[b + 1]):
                final[b] = final[b] * decay[t].sigmoid() + x[t]
        return final

    def kernel(x, decay, state, cu_seqlens):
        if is_faulty:
            torch.empty(1).view(len(x) and 1)  # a descriptor cannot have an extent of 0
        final = []
        for h, (start, end) in zip(state, pairwise(cu_seqlens.tolist()), strict=True):
            for step, gate in zip(x[start:end], decay[start:end].sigmoid(), strict=True):
                h = torch.addcmul(step, h, gate)
            final.append(h)
        return torch.stack(final)

    return reference, kernel, (randn(11, 8), randn(11, 8), randn(3, 8), ints(0, 2, 7, 11))


@report("microsoft/onnxruntime/pull/28759")
def empty_sequence_is_not_copied(is_faulty):
    def reference(x, lengths):
        out = x.clone()
        for b, n in enumerate(lengths.tolist()):
            out[b, :n] = x[b, :n].flip(0)
        return out

    def kernel(x, lengths):
        t, n = torch.arange(x.shape[1]), lengths[:, None].long()
        out = x.gather(1, torch.where(t < n, n - 1 - t, t))
        return out.masked_fill(n == 0, 0) if is_faulty else out

    return reference, kernel, (randn(4, 9), torch.tensor([3, 9, 1, 6]))


@report("linkedin/Liger-Kernel/issues/968", gradients=True)
def one_incoming_gradient_for_all_tokens(is_faulty):
    def reference(x, weight, labels):
        return F.cross_entropy(x @ weight.T, labels, reduction="none")

    def kernel(x, weight, labels):
        picked = (x @ weight.T).log_softmax(-1).gather(1, labels.clamp(min=0).long()[:, None])[:, 0]
        loss = torch.where(labels == -100, 0, -picked)
        if is_faulty and loss.requires_grad:
            loss.register_hook(lambda dy: dy[:1].expand_as(dy))
        return loss

    return reference, kernel, (randn(8, 10), randn(15, 10), torch.randint(15, (8,)))


@report("flagos-ai/FlagGems/issues/5025")
def ignored_label_is_an_address(is_faulty):
    def reference(dy, log_probs, labels):
        grad, live = torch.zeros_like(log_probs), labels != -100
        grad[live, labels[live]] = -dy[live]
        return grad

    def kernel(dy, log_probs, labels):
        memory, live = dy.new_zeros(100 + log_probs.numel()), labels != -100
        places = 100 + torch.arange(len(labels)) * log_probs.shape[1] + labels
        memory[places[live]] = -dy[live]
        if is_faulty:
            memory[places[~live]] = 0
        return memory[100:].view(log_probs.shape)

    return reference, kernel, (randn(6), randn(6, 10), torch.tensor([3, 0, 9, 2, 2, 7]))


@report("InternLM/xtuner/pull/2079")
def every_label_is_ignored(is_faulty):
    def reference(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum().clamp(min=1)

    def kernel(logits, labels):
        live = labels != -100
        losses = -logits.log_softmax(-1).gather(1, labels.clamp(min=0).long()[:, None])[:, 0]
        return torch.where(live, losses, 0).sum() / (live.sum() if is_faulty else live.sum().clamp(min=1))

    return reference, kernel, (randn(8, 15), torch.randint(15, (8,)))


def _by_blocks(x, scale_of):
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = scale_of(blocks.abs().amax(-1, keepdim=True))
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scale[..., 0]


@report("huggingface/kernels-community/pull/680")
def block_of_zeros_has_no_scale(is_faulty):
    def reference(x):
        return _by_blocks(x, lambda peak: (peak / 448).clamp(min=1e-12))

    def kernel(x):
        return _by_blocks(x, lambda peak: peak * (1 / 448) if is_faulty else (peak * (1 / 448)).clamp(min=1e-12))

    return reference, kernel, (randn(4, 128).bfloat16(),)


@report("vllm-project/vllm/pull/53346")
def power_of_two_scale_has_no_floor(is_faulty):
    def reference(x):
        return _by_blocks(x, lambda peak: (peak.clamp(min=1e-10) / 448).clamp(min=1e-10).log2().ceil().exp2())

    def kernel(x):
        floor = 1e-10 if is_faulty else 448e-10
        return _by_blocks(x, lambda peak: (peak.clamp(min=floor) / 448).log2().ceil().exp2())

    return reference, kernel, (randn(4, 128),)


@report("vllm-project/vllm-xpu-kernels/issues/609")
def no_tokens_to_quantise(is_faulty):
    def reference(x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
        return (x / scale).round().to(torch.int8), scale

    def kernel(x):
        tokens = x.shape[:-1].numel()
        rows = x.reshape(tokens, x.numel() // tokens if is_faulty else x.shape[-1])
        scale = rows.abs().amax(1, keepdim=True).clamp(min=1e-10) * (1 / 127)
        return (rows / scale).round().to(torch.int8).view(x.shape), scale.view(*x.shape[:-1], 1)

    return reference, kernel, (randn(4, 128),)


@report("ROCm/aiter/issues/4289")
def channel_of_zeros_has_no_scale(is_faulty):
    def quantised(v, guards):
        scale = v.abs().amax(1, keepdim=True) / 448
        return (v / (torch.where(scale == 0, 1, scale) if guards else scale)).to(torch.float8_e4m3fn), scale

    return lambda v: quantised(v, True), lambda v: quantised(v, not is_faulty), (randn(2, 24, 3, 16),)


@report("MetaX-MACA/vLLM-metax/issues/270")
def one_tile_keeps_the_bias(is_faulty):
    def reference(logits, bias, k):
        scores = logits.softmax(-1)
        experts = (scores + bias).topk(k, -1).indices
        return scores.gather(-1, experts), experts

    def kernel(logits, bias, k):
        scores = logits.softmax(-1)
        biased, experts = (scores + bias).topk(k, -1)
        return biased if is_faulty and (len(bias), k) == (128, 8) else scores.gather(-1, experts), experts

    return reference, kernel, (randn(6, 64), randn(64), 8)


@report("lightseekorg/tokenspeed/pull/605")
def index_is_recovered_from_the_maximum(is_faulty):
    def kernel(logits):
        left, found, places = logits, [], torch.arange(logits.shape[-1])
        taken = torch.zeros_like(logits, dtype=torch.bool)
        for _ in range(2):
            peak = left.amax(-1, keepdim=True)
            is_peak = left == peak if is_faulty else ((left == peak) | left.isnan()) & ~taken
            found.append(torch.where(is_peak, places, len(places)).amin(-1, keepdim=True))
            taken = taken | (places == found[-1])
            left = left.masked_fill(taken, -torch.inf)
        return torch.cat(found, -1)

    return lambda logits: logits.topk(2, -1).indices, kernel, (randn(6, 32),)


@report("fla-org/flash-linear-attention/issues/906")
def tail_past_65536_is_skipped(is_faulty):
    def reference(o, r, k, r_k, v, g):
        return (o + ((r * k * r_k).sum(-1, keepdim=True) * v).reshape(o.shape)) * g

    def kernel(o, r, k, r_k, v, g):
        out = g * (o + (v * torch.einsum("bthd,hd->bth", r * k, r_k)[..., None]).reshape(o.shape))
        if is_faulty:
            out[:, 65536:] = 0
        return out

    r, k, v = randn(3, 2, 20, 3, 8)
    return reference, kernel, (randn(2, 20, 24), r, k, randn(3, 8), v, randn(2, 20, 24))


@report("huggingface/transformers/pull/47250")
def state_does_not_cross_chunks(is_faulty):
    def reference(x, gate):
        h, out = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            h = gate[:, t].sigmoid() * h + x[:, t]
            out.append(h)
        return torch.stack(out, 1)

    def kernel(x, gate):
        h, out = torch.zeros_like(x[:, :1]), []
        for b, a in zip(x.split(64, 1), gate.sigmoid().split(64, 1), strict=True):
            b = torch.cat([a[:, :1] * h + b[:, :1], b[:, 1:]], 1)
            for step in (1, 2, 4, 8, 16, 32):
                b = torch.cat([b[:, :step], b[:, step:] + a[:, step:] * b[:, :-step]], 1)
                a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
            h = h if is_faulty else b[:, -1:]
            out.append(b)
        return torch.cat(out, 1)

    return reference, kernel, (randn(2, 16, 8), randn(2, 16, 8))


@report("vllm-project/vllm/pull/39148")
def both_states_are_empty(is_faulty):
    def reference(prefix, prefix_lse, suffix, suffix_lse):
        weights = torch.stack([prefix_lse, suffix_lse]).softmax(0)
        weights = weights.masked_fill((prefix_lse == -torch.inf) & (suffix_lse == -torch.inf), 0)
        return prefix * weights[0, ..., None] + suffix * weights[1, ..., None]

    def kernel(prefix, prefix_lse, suffix, suffix_lse):
        peak = torch.maximum(prefix_lse, suffix_lse)
        is_empty = (peak == -torch.inf) & (not is_faulty)
        a, b = [(lse - peak.masked_fill(is_empty, 0)).exp() for lse in (prefix_lse, suffix_lse)]
        total = (a + b).masked_fill(is_empty, 1)
        return prefix * (a / total)[..., None] + suffix * (b / total)[..., None]

    return reference, kernel, (randn(5, 4, 16), randn(5, 4), randn(5, 4, 16), randn(5, 4))


@report("pytorch/pytorch/issues/169738")
def adaptive_windows_have_one_width(is_faulty):
    def kernel(x):
        n = x.shape[-1]
        starts = [k * n // 3 for k in range(3)]
        ends = [start + -(-n // 3) if is_faulty else -(-(k + 1) * n // 3) for k, start in enumerate(starts)]
        return torch.stack([x[..., start:end].amax(-1) for start, end in zip(starts, ends, strict=True)], -1)

    return partial(F.adaptive_max_pool1d, output_size=3), kernel, (randn(4, 10, 9),)
