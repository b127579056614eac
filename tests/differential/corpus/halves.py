"""Half precision: errors of method that its wide bounds could hide, and kernels that round as often as they may."""

import math

import numpy as np

from corpus.attention import flash, plain, rope, scores
from corpus.elementwise import sigmoid
from corpus.entries import HALVES, correct, faulty, on_rows, reduced, widened
from corpus.fusions import add_norm, gated, gated_kernel, masked, masked_softmax
from corpus.norms import layer_norm, rms_norm, tempered, two_pass
from corpus.parts import logsumexp, mean, softmax
from opsem import ops
from opsem.spec import Tensor, operator, require


def coarse(x):
    return x.astype("bfloat16").astype(x.dtype)


def unclamped_one_pass(x):
    return mean(x), mean(x * x) - mean(x) ** 2


def by_reciprocal_one_pass(x):
    share = np.float32(1 / max(x.shape[-1], 1))
    centre = x.sum(-1, keepdims=True) * share
    return centre, (x * x).sum(-1, keepdims=True) * share - centre * centre


def one_pass_in_half(x, weight, bias, eps):
    centre = row_mean(x)
    variance = np.maximum(row_mean(x * x) - centre * centre, x.dtype.type(0))
    return layer_norm(lambda _: (centre.astype("f4"), variance.astype("f4")))(x, weight, bias, eps)


def clamped(limit, weigh=softmax):
    return lambda x: weigh(np.where(np.isfinite(x), x.clip(-limit, limit), x))


def floored(x):
    weights = np.exp(np.where(np.isneginf(x), x, np.maximum(x - x.max(-1, keepdims=True), -5)))
    return weights / weights.sum(-1, keepdims=True)


def loss(prepare):
    def kernel(logits, labels):
        logits = prepare(logits)
        return mean(logsumexp(logits) - logits[np.arange(len(labels)), labels])[0]

    return widened(kernel)


def row_mean(x):
    return mean(x.astype("f4")).astype(x.dtype)


def stepwise_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return (weights / weights.sum(-1, np.float32, keepdims=True)).astype(x.dtype)


def by_rounded_logsumexp(x):
    peak = x.max(-1, keepdims=True)
    return np.exp(x - (peak + np.log(np.exp(x - peak).sum(-1, np.float32, keepdims=True)).astype(x.dtype)))


def in_base_two(x):
    scaled = (x.astype("f4") * math.log2(math.e)).astype(x.dtype).astype("f4")
    weights = np.exp2(scaled - scaled.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)


def along(kernel):
    return lambda x, axis: np.moveaxis(kernel(np.moveaxis(x, axis, -1)), -1, axis)


def eager_attention(weigh, scales_first=False):
    """Each tensor between the products is kept in the dtype."""

    def kernel(q, k, v, causal):
        scale = q.dtype.type(1 / math.sqrt(max(q.shape[-1], 1)))
        found = widened(np.matmul)(q * scale, k.mT) if scales_first else widened(np.matmul)(q, k.mT) * scale
        found = np.where(np.tri(*found.shape[-2:], 0, bool) | (not causal), found, q.dtype.type(-np.inf))
        return widened(np.matmul)(weigh(found), v)

    return kernel


def stepwise_layer_norm(x, weight, bias, eps):
    centred = (x - row_mean(x)).astype("f4")
    return (centred / np.sqrt(mean(centred * centred) + eps)).astype(x.dtype) * weight + bias


def stepwise_silu_grad(dy, x):
    share, one = widened(sigmoid)(x), x.dtype.type(1)
    return dy * share * (one + x * (one - share))


@operator
def projected(a: Tensor, b: Tensor, v: Tensor) -> Tensor:
    """One rounding of the sum moves every element, and may well go the way that a cast would."""
    require((a.rank == 1) & (b.shape == a.shape) & (v.shape == a.shape))
    return ops.mul(ops.dot(a, b), v)


def attention_through(change):
    return widened(lambda q, k, v, causal: softmax(change(scores(q, k, causal))) @ v)


faulty("one-pass variance", ops.layer_norm, "float16", layer_norm(unclamped_one_pass))
faulty("one-pass variance by a reciprocal", ops.layer_norm, HALVES, layer_norm(by_reciprocal_one_pass))
faulty("one-pass variance in half", ops.layer_norm, HALVES, one_pass_in_half, requires=lambda x: abs(x) <= 200)
faulty("clamps at 50", ops.softmax, HALVES, on_rows(clamped(50)))
faulty("clamps at 50", ops.attention, HALVES, plain(clamped(50)))
faulty("clamps at 80", ops.attention, HALVES, plain(clamped(80)), sizes={"q": (..., 64)})
faulty("clamps at 50", ops.tempered_softmax, HALVES, tempered(lambda x, t: clamped(50)(x / t)))
faulty("clamps at 50", masked_softmax, HALVES, masked(clamped(50)))
faulty("clamps at 50", ops.cross_entropy, HALVES, loss(clamped(50, lambda x: x)))
faulty(
    "caps softly at 50",
    ops.attention,
    HALVES,
    attention_through(lambda s: np.where(s > -np.inf, 50 * np.tanh(s / 50), s)),
)
faulty("floors the exponent", ops.attention, HALVES, plain(floored))
faulty("input through bfloat16", ops.softmax, "float16", on_rows(lambda x: softmax(coarse(x))))
faulty("result through bfloat16", ops.softmax, "float16", on_rows(lambda x: coarse(softmax(x))))
faulty("input through bfloat16", ops.layer_norm, "float16", lambda x, *rest: layer_norm()(coarse(x), *rest))
faulty("result through bfloat16", ops.layer_norm, "float16", lambda *args: coarse(layer_norm()(*args)))
faulty("moments through bfloat16", ops.layer_norm, "float16", layer_norm(lambda x: map(coarse, two_pass(x))))
faulty("weight through bfloat16", ops.rms_norm, "float16", lambda x, w, eps: rms_norm()(x, coarse(w), eps))
faulty("values through bfloat16", ops.attention, "float16", lambda q, k, v, c: plain()(q, k, coarse(v), c))
faulty("operands through bfloat16", ops.matmul, "float16", widened(lambda a, b: coarse(a) @ coarse(b)))
faulty("products through bfloat16", gated, "float16", gated_kernel(through="bfloat16"))
faulty("gate through bfloat16", ops.swiglu, "float16", widened(lambda a, b: coarse(a * sigmoid(a)) * b))
faulty("tables through bfloat16", ops.rope, "float16", widened(lambda x, c, s: rope(x, coarse(c), coarse(s))))
faulty("clamps at 88", ops.logsumexp, HALVES, reduced(clamped(88, logsumexp)))

# The standard bound allows these.
FUSED = {"precision": "fused"}
faulty("sum through bfloat16", add_norm, "float16", lambda x, r, w, eps: rms_norm()(coarse(x + r), w, eps), **FUSED)
faulty("weights through bfloat16", ops.attention, "float16", flash(through="bfloat16"), **FUSED)
faulty("logits through bfloat16", ops.attention, "float16", attention_through(coarse), **FUSED)
faulty("logits through bfloat16", ops.cross_entropy, "float16", loss(coarse), **FUSED)

for name, weigh, dtypes in [
    ("each step in half", stepwise_softmax, HALVES),
    ("logsumexp in half", by_rounded_logsumexp, HALVES),
    ("base 2 in half", in_base_two, "bfloat16"),  # in float16, the scaling overflows where the logit does not
]:
    correct(name, ops.softmax, dtypes, along(weigh), max_size=8192)
    correct(name, ops.attention, dtypes, eager_attention(weigh), max_size=8192)
    correct(name, masked_softmax, dtypes, lambda x, m, s, weigh=weigh: weigh(masked(lambda x: x)(x, m, s)))
correct("queries scaled first", ops.attention, HALVES, eager_attention(widened(softmax), scales_first=True))
correct("heads of 64 in half", ops.attention, HALVES, eager_attention(widened(softmax)), sizes={"q": (..., 64)})
correct("each step in half", ops.layer_norm, HALVES, stepwise_layer_norm)
correct("by logsumexp", ops.cross_entropy, HALVES, loss(lambda x: x))
correct("each step in half", ops.silu_grad, HALVES, stepwise_silu_grad)
correct("products in half", projected, HALVES, lambda a, b, v: (a * b).sum(dtype="f4").astype(a.dtype) * v)
