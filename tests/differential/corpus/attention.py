"""Attention in blocks, forward and backward, and the rotary embedding."""

import math

import numpy as np

from corpus.entries import FLOATS, HALVES, correct, faulty, widened
from corpus.parts import logsumexp, padded, softmax, sum_to, tf32
from opsem import ops

THREE = "float32 float16 bfloat16"
HEADS = {"sizes": {"q": (None, None, None, 64), "v": (..., 64)}, "fixed": {"causal": True}}


def scores(q, k, causal, scale=None, align="start", diagonal=0, hidden=-np.inf):
    found = q @ k.mT * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    diagonal += k.shape[-2] - q.shape[-2] if align == "end" else 0
    return np.where(np.tri(*found.shape[-2:], diagonal, bool), found, found.dtype.type(hidden)) if causal else found


def plain(weigh=softmax, **how):
    return widened(lambda q, k, v, causal, **named: weigh(scores(q, k, causal, **named | how)) @ v)


def flash(block=32, rescales=(True, True), through=None, keeps=None, start=-np.inf, base=np.exp):
    """`through` is the dtype of the weights in the product, and `keeps` that of the running output."""

    def kernel(q, k, v, causal, **named):
        whole, step = scores(q, k, causal, **named), max(block, k.shape[-2] // 64)
        peak = np.full((*q.shape[:-1], 1), start, q.dtype)
        mass, out = np.zeros_like(peak), np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
        for first in range(0, k.shape[-2], step):
            part = whole[..., first : first + step]
            new = np.maximum(peak, part.max(-1, keepdims=True))
            shift = np.where(np.isneginf(new), 0, new)
            weights, fall = base(part - shift), base(peak - shift)
            mass = mass * (fall if rescales[0] else 1) + weights.sum(-1, keepdims=True)
            weights = weights.astype(through or q.dtype).astype(q.dtype)
            out = out * (fall if rescales[1] else 1) + weights @ v[..., first : first + step, :]
            out, peak = out.astype(keeps or q.dtype).astype(q.dtype), new
        return out / (np.where(mass == 0, 1, mass) if named.get("align") == "end" else mass)

    return widened(kernel)


def split_keys(weighs=True):
    def kernel(q, k, v, causal):
        whole, step = scores(q, k, False), max(512, k.shape[-2] // 8)
        parts = [(whole[..., n : n + step], v[..., n : n + step, :]) for n in range(0, k.shape[-2], step)]
        shares = softmax(np.stack([logsumexp(s) * weighs for s, _ in parts], -1))
        return sum(shares[..., [n]] * (softmax(s) @ values) for n, (s, values) in enumerate(parts))

    return widened(kernel)


def by_blocks(q, k, v, causal):
    """Inside a block of 64 on the diagonal, the mask counts from the block's own start."""
    seen = np.arange(k.shape[-2]) <= np.arange(q.shape[-2])[:, None]
    seen &= np.arange(k.shape[-2]) % 64 <= np.arange(q.shape[-2])[:, None] % 64
    return softmax(np.where(seen | (not causal), scores(q, k, False), -np.inf)) @ v


def unmasked_tail(q, k, v, causal):
    k, v = (padded(x.mT, 64).mT for x in (k, v))
    return softmax(scores(q, k, causal)) @ v


def backward(scales_keys=True, subtracts=1, masks=True, through=None, rows=None):
    """From the saved logsumexp and output, as FlashAttention does."""

    def kernel(dy, q, k, v, causal):
        def kept(x):
            return x.astype(through or x.dtype).astype(x.dtype)

        whole, scale = scores(q, k, causal), 1 / math.sqrt(max(q.shape[-1], 1))
        out = kept(kept(softmax(whole)) @ v)
        weights = np.exp((whole if masks else scores(q, k, False)) - logsumexp(whole)[..., None])
        ds = kept(weights * (dy @ v.mT - subtracts * (dy * out).sum(-1, keepdims=True)))
        dv = kept(weights)[..., :rows, :].mT @ dy[..., :rows, :]
        return ds @ k * scale, ds.mT @ q * (scale if scales_keys else 1), dv

    return widened(kernel)


def grouped(spread, kernel=plain()):  # noqa: B008
    def run(q, k, v, causal):
        heads = spread(np.arange(q.shape[-3]), k.shape[-3], q.shape[-3] // k.shape[-3])
        return kernel(q, k.take(heads, -3), v.take(heads, -3), causal)

    return run


def rope(x, cos, sin, sign=1):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - sign * b * sin, b * cos + sign * a * sin], -1)


def interleaved(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def stale(x, cos, sin):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a := a * cos - b * sin, b * cos + a * sin], -1)


def rope_grad(sign):
    def kernel(dy, x, cos, sin):
        (a, b), (da, db) = np.split(x, 2, -1), np.split(dy, 2, -1)
        return rope(dy, cos, sin, sign), sum_to(da * a + db * b, cos.shape), sum_to(db * a - da * b, cos.shape)

    return widened(kernel)


faulty("sees one key ahead", ops.attention, THREE, plain(diagonal=1))
faulty("misses its own key", ops.attention, "float32", plain(diagonal=-1))
faulty("aligned at the end", ops.attention, "float32", plain(align="end"))
faulty("masks with -10,000", ops.attention, "float32", plain(hidden=-1e4), finite=True)
faulty("no shift", ops.attention, THREE, plain(lambda s: softmax(s, 0)))
faulty("scale by the values", ops.attention, "float32", lambda q, k, v, c: plain()(q, k, v, c, scale=1 / 8))
faulty("scale ignored", ops.attention, "float32", plain(scale=None), vary="scale")
faulty("empty rows are NaN", ops.attention, "float32", plain(), fixed={"align": "end"})
faulty("mass not rescaled", ops.attention, THREE, flash(rescales=(False, True)))
faulty("output not rescaled", ops.attention, THREE, flash(rescales=(True, False)))
faulty("nothing rescaled", ops.attention, THREE, flash(128, rescales=(False, False)))
faulty("nothing rescaled, heads of 64", ops.attention, THREE, flash(128, rescales=(False, False)), **HEADS)
faulty("peak starts at 0", ops.attention, THREE, flash(start=0))
faulty("base 2, unscaled", ops.attention, "bfloat16", flash(base=np.exp2))
faulty("weights in half", ops.attention, "float32", flash(through=np.float16))
faulty("TF32 unannounced", ops.attention, "float32", lambda q, k, v, c: plain()(tf32(q), tf32(k), v, c))
faulty("mask within a block", ops.attention, THREE, widened(by_blocks))
faulty("mask within a block, heads of 64", ops.attention, "bfloat16", widened(by_blocks), **HEADS)
faulty("tail not masked", ops.attention, THREE, widened(unmasked_tail))
faulty("splits weigh the same", ops.attention, THREE, split_keys(False), fixed={"causal": False})
faulty("keys' scale lost", ops.attention_grad, THREE, backward(scales_keys=False))
faulty("no row term", ops.attention_grad, "bfloat16", backward(subtracts=0))
faulty("no mask", ops.attention_grad, "float16", backward(masks=False))
faulty("first 128 queries", ops.attention_grad, THREE, backward(rows=128))
faulty("first 128 queries, heads of 64", ops.attention_grad, "float16", backward(rows=128), **HEADS)
faulty("heads in turn", ops.grouped_attention, "float32 bfloat16", grouped(lambda h, groups, size: h % groups))
faulty("divides by the groups", ops.grouped_attention, "float32", grouped(lambda h, groups, _: h // groups % groups))
faulty("neighbours as pairs", ops.rope, "float32", interleaved)
faulty("turns backward", ops.rope, "bfloat16", widened(lambda *a: rope(*a, sign=-1)))
faulty("reads what it wrote", ops.rope, "float16", widened(stale))
faulty("turns forward", ops.rope_grad, "float32", rope_grad(1))

correct("plain", ops.attention, FLOATS, plain())
correct("in blocks", ops.attention, FLOATS, flash())
correct("in blocks, weights in half", ops.attention, "float16", flash(through="float16"))
correct("in blocks, weights in half", ops.attention, "bfloat16", flash(through="bfloat16"), precision="fused")
correct("in blocks, heads of 64", ops.attention, THREE, flash(), **HEADS)
correct("in blocks, any option", ops.attention, "float32", flash(), vary=["scale", "align"])
correct("base 2", ops.attention, "float32", flash(base=lambda x: np.exp2(x * math.log2(math.e))))
correct("split keys", ops.attention, THREE, split_keys(), fixed={"causal": False}, finite=True)
correct("from the logsumexp", ops.attention_grad, FLOATS, backward())
for half in HALVES.split():
    correct("from the logsumexp, in half", ops.attention_grad, half, backward(through=half))
correct("repeats", ops.grouped_attention, "float32 bfloat16", grouped(lambda h, _, size: h // max(size, 1), flash()))
correct("in its own dtype", ops.rope, FLOATS, rope)
correct("turns back", ops.rope_grad, THREE, rope_grad(-1))
