"""Normalisations, forward and backward."""

import numpy as np

from corpus.entries import FLOATS, HALVES, correct, faulty, on_rows, widened
from corpus.parts import in_order, mean, online_softmax, padded, softmax, welford, whole_blocks
from opsem import ops

THREE = "float32 float16 bfloat16"


def two_pass(x):
    return mean(x), mean((x - mean(x)) ** 2)


def one_pass(x):
    return mean(x), np.maximum(mean(x * x) - mean(x) ** 2, 0)


def shifted(x):
    """One pass, about the first element's neighbourhood."""
    centre = mean(x[..., :32])
    return centre + mean(x - centre), mean((x - centre) ** 2) - mean(x - centre) ** 2


def root(variance, eps):
    return np.sqrt(variance + eps)


def layer_norm(moments=two_pass, root=root):
    def kernel(x, weight, bias, eps):
        centre, variance = moments(x)
        return (x - centre) / root(variance, eps) * weight + bias

    return widened(kernel)


def folded_norm(x, weight, bias, eps):
    centre, variance = welford(x)
    scale = weight / root(variance, eps)
    return x * scale + (bias - centre * scale)


def rms_norm(squares=lambda x: mean(x * x), root=root):
    return widened(lambda x, weight, eps: x * (1 / root(squares(x), eps)) * weight)


def as_in_llama(x, weight, eps):
    return weight * rms_norm()(x, np.float32(1), eps)


def columns(x, through=None, most=None):
    rows = x.reshape(-1, x.shape[-1])[:most] if x.size else np.zeros((0, x.shape[-1]), x.dtype)
    return in_order(rows.T.astype(through or x.dtype)).astype(x.dtype)


def layer_norm_grad(centres=1, weighs=True, uses_eps=True, **how):
    def kernel(dy, x, weight, bias, eps):
        centre, variance = two_pass(x)
        scale = 1 / root(variance, eps)
        unit, weighted = (x - centre) * scale, dy * weight
        along = mean(unit * (weighted if weighs else dy)) * (1 if uses_eps else (variance + eps) / (variance + 1e-30))
        return (weighted - (unit * along + centres * mean(weighted))) * scale, columns(dy * unit, **how), columns(dy)

    return widened(kernel)


def expanded_grad(dy, x, weight, bias, eps):
    """As a·dy + b·x + c, from sums over the row of x itself."""
    centre, variance = two_pass(x)
    scale, weighted = 1 / root(variance, eps), dy * weight
    b = (mean(weighted) * centre - mean(weighted * x)) * scale**3
    dx = scale * weighted + b * x + (-b * centre - mean(weighted) * scale)
    return dx, columns(dy * (x * scale - centre * scale)), columns(dy)


def rms_norm_grad(power=3, **how):
    def kernel(dy, x, weight, eps):
        scale = 1 / root(mean(x * x), eps)
        dx = dy * weight * scale - (x * scale) * mean(dy * weight * (x * scale)) * scale ** (power - 2)
        return dx, columns(dy * (x * scale), **how)

    return widened(kernel)


def tempered(kernel):
    return lambda x, t, axis: on_rows(lambda rows: kernel(rows, t))(x, axis)


def unbiased(x):
    return mean(x), two_pass(x)[1] * (x.shape[-1] / max(x.shape[-1] - 1, 1))


def unmasked(x):
    """The padding of a block is 0, and so differs from the mean."""
    return mean(x), ((padded(x, 64) - mean(x)) ** 2).sum(-1, keepdims=True) / x.shape[-1]


def mean_of_blocks(x):
    """Each block counts the same, the short last one too."""
    blocks = [mean(x[..., k : k + 1024] ** 2) for k in range(0, x.shape[-1], 1024)] or [mean(x)]
    return sum(blocks) / len(blocks)


def in_half(x):
    return (in_order((x * x).astype(np.float16))[..., None] / np.float32(x.shape[-1])).astype(x.dtype)


faulty("one-pass variance", ops.layer_norm, "float32 float64", layer_norm(one_pass))
faulty("eps outside", ops.layer_norm, THREE, layer_norm(root=lambda v, eps: np.sqrt(v) + eps))
faulty("eps as a floor", ops.layer_norm, "float32 bfloat16", layer_norm(root=lambda v, e: np.sqrt(np.maximum(v, e))))
faulty("eps fixed", ops.layer_norm, "float32", layer_norm(root=lambda v, eps: root(v, 1e-5)))
faulty("eps of 1e-6", ops.layer_norm, THREE, layer_norm(root=lambda v, eps: root(v, 1e-6)), fixed={"eps": 1e-5})
faulty("unbiased", ops.layer_norm, THREE, layer_norm(unbiased))
faulty("unbiased, long rows", ops.layer_norm, "float32", layer_norm(unbiased), sizes={"x": (None, 768)})
faulty("padding counts", ops.layer_norm, THREE, layer_norm(unmasked))
faulty("mean in half", ops.layer_norm, "float32", layer_norm(lambda x: two_pass(x.clip(-6e4, 6e4).astype("f2"))))
faulty("bias before weight", ops.layer_norm, "float32", lambda x, w, b, e: layer_norm()(x, w, b * w, e))
faulty("eps outside", ops.rms_norm, THREE, rms_norm(root=lambda v, eps: np.sqrt(v) + eps))
faulty("eps before the mean", ops.rms_norm, "float32", lambda x, w, eps: rms_norm()(x, w, eps / max(len(w), 1)))
faulty("mean of blocks", ops.rms_norm, THREE, rms_norm(mean_of_blocks))
faulty("drops a tail", ops.rms_norm, THREE, rms_norm(lambda x: mean(whole_blocks(x, 8, 64) ** 2)))
faulty("sums in half", ops.rms_norm, "float16", rms_norm(in_half))
faulty("rough reciprocal root", ops.rms_norm, "float32", rms_norm(root=lambda v, e: root(v, e) * (1 + 2**-14)))
faulty("mean not taken off", ops.layer_norm_grad, THREE, layer_norm_grad(centres=0))
faulty("weight left out", ops.layer_norm_grad, "float32 bfloat16", layer_norm_grad(weighs=False))
faulty("eps left out", ops.layer_norm_grad, "float32", layer_norm_grad(uses_eps=False), fixed={"eps": 1e-5})
faulty("first 1,024 rows", ops.layer_norm_grad, THREE, layer_norm_grad(most=1024))
faulty("weight's sum in half", ops.layer_norm_grad, "float16", layer_norm_grad(through=np.float16))
faulty("weight's sum in bfloat16", ops.rms_norm_grad, "bfloat16", rms_norm_grad(through="bfloat16"))
faulty("square for the cube", ops.rms_norm_grad, THREE, rms_norm_grad(power=2))
faulty("no shift", ops.tempered_softmax, "float32", tempered(lambda x, t: softmax(x / t, 0)))
faulty("shift not scaled", ops.tempered_softmax, THREE, tempered(lambda x, t: softmax(x / t, x.max(-1)[..., None])))

correct("two passes", ops.layer_norm, FLOATS, layer_norm())
correct("Welford", ops.layer_norm, FLOATS, layer_norm(welford))
correct("shifted", ops.layer_norm, "float32", layer_norm(shifted))
correct("as a scale and a shift", ops.layer_norm, THREE, widened(folded_norm))
correct("in order", ops.rms_norm, FLOATS, rms_norm(lambda x: in_order(x * x)[..., None] / x.shape[-1]))
correct("weight in half", ops.rms_norm, HALVES, as_in_llama)
correct("from the unit row", ops.layer_norm_grad, FLOATS, layer_norm_grad())
correct("expanded", ops.layer_norm_grad, THREE, widened(expanded_grad))
correct("from the unit row", ops.rms_norm_grad, FLOATS, rms_norm_grad())
correct("online", ops.tempered_softmax, THREE, tempered(lambda x, t: online_softmax(x * (1 / t))))
correct("shift first", ops.tempered_softmax, "float32", tempered(lambda x, t: softmax((x - x.max(-1)[..., None]) / t)))
