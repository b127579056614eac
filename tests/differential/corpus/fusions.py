"""Operators that a user fuses from others, and their derived gradients."""

import numpy as np

from corpus.elementwise import sigmoid
from corpus.entries import correct, faulty, widened
from corpus.norms import columns, layer_norm, one_pass, rms_norm, rms_norm_grad
from corpus.parts import logsumexp, mean, online_softmax, softmax, split_k
from opsem import ops
from opsem.spec import Indices, Mask, Real, Tensor, operator, require, tensor, where

THREE = "float32 float16 bfloat16"


@operator
def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: Real) -> Tensor:
    require(x.shape == residual.shape)
    return ops.rms_norm(ops.add(x, residual), weight, eps)


@operator
def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    require((x.rank == 2) & (gate.rank == 2))
    return ops.swiglu(ops.matmul(x, gate), ops.matmul(x, up))


@operator
def masked_softmax(x: Tensor, mask: Mask, scale: Real) -> Tensor:
    require(mask.shape == x.shape)
    return ops.softmax(tensor(x.shape, lambda i: where(mask[i], x[i] * scale, float("-inf"))), -1)


@operator
def capped_loss(logits: Tensor, labels: Indices) -> Tensor:
    return ops.cross_entropy(ops.tanh(logits / 30) * 30, labels)


@operator
def norm_linear(x: Tensor, weight: Tensor, bias: Tensor, matrix: Tensor) -> Tensor:
    require((x.rank == 2) & (matrix.rank == 2))
    return ops.matmul(ops.layer_norm(x, weight, bias, 1e-5), matrix)


def add_norm_grad(to_residual=lambda dx, dy: dx):
    def kernel(dy, x, residual, weight, eps):
        dx, dw = rms_norm_grad()(dy, x + residual, weight, eps)
        return dx, to_residual(dx, dy), dw

    return widened(kernel)


def gated_kernel(product=np.matmul, through=None):
    def kernel(x, gate, up):
        a, b = (product(x, w).astype(through or x.dtype).astype(x.dtype) for w in (gate, up))
        return a * sigmoid(a) * b

    return widened(kernel)


def gated_grad(both=1):
    def kernel(dy, x, gate, up):
        a, b = x @ gate, x @ up
        da, db = dy * b * sigmoid(a) * (1 + a * (1 - sigmoid(a))), dy * a * sigmoid(a)
        return da @ gate.T + both * db @ up.T, x.T @ da, x.T @ db

    return widened(kernel)


def masked(weigh=softmax, hidden=-np.inf):
    return widened(lambda x, mask, scale: weigh(np.where(mask, x * scale, x.dtype.type(hidden))))


def masked_grad(scales=True):
    def kernel(dy, x, mask, scale):
        y = masked()(x, mask, scale)
        return np.where(mask, y * (dy - (dy * y).sum(-1, keepdims=True)) * (scale if scales else 1), 0)

    return widened(kernel)


def capped(caps_label=True):
    def kernel(logits, labels):
        soft = 30 * np.tanh(logits / 30)
        return mean(logsumexp(soft) - (soft if caps_label else logits)[np.arange(len(labels)), labels])[0]

    return widened(kernel)


def capped_grad(slope=lambda t: 1 - t * t):
    def kernel(dy, logits, labels):
        t = np.tanh(logits / 30)
        hot = np.arange(logits.shape[1]) == labels[:, None]
        return (np.exp(30 * t - logsumexp(30 * t)[:, None]) - hot) * slope(t) * (dy / len(labels))

    return widened(kernel)


def norm_linear_grad(dy, x, weight, bias, matrix):
    centred = x - mean(x)
    scale = 1 / np.sqrt(mean(centred**2) + 1e-5)
    unit, back = centred * scale, dy @ matrix.T
    dx = (back * weight - mean(back * weight) - unit * mean(back * weight * unit)) * scale
    return dx, columns(back * unit), columns(back), (unit * weight + bias).T @ dy


def eps_outside(variance, eps):
    return np.sqrt(variance) + eps


faulty("adds afterwards", add_norm, "bfloat16", widened(lambda x, r, w, eps: rms_norm()(x, w, eps) + r))
faulty("eps outside", add_norm, THREE, widened(lambda x, r, w, eps: rms_norm(root=eps_outside)(x + r, w, eps)))
faulty("scale of x alone", add_norm, "float16", widened(lambda x, r, w, e: (x + r) / np.sqrt(mean(x * x) + e) * w))
faulty("residual gets dy", add_norm.gradient, THREE, add_norm_grad(lambda dx, dy: dy))
faulty("drops a tail", gated, THREE, gated_kernel(lambda x, w: x[:, : (n := max(64, len(w) // 64 * 64))] @ w[:n]))
faulty("products in half", gated, "float32", gated_kernel(through="bfloat16"))
faulty("one path to x", gated.gradient, THREE, gated_grad(0))
faulty("masks with 0", masked_softmax, "bfloat16", masked(hidden=0))
faulty("masks with -10,000", masked_softmax, "float32", masked(hidden=-1e4), finite=True)
faulty("never rescales", masked_softmax, THREE, masked(lambda x: online_softmax(x, rescales=False)))
faulty("scale lost", masked_softmax.gradient, "float32 bfloat16", masked_grad(False))
faulty("label not capped", capped_loss, THREE, capped(False))
faulty("slope lost", capped_loss.gradient, THREE, capped_grad(lambda t: 1))
faulty("one-pass variance", norm_linear, "float32", lambda x, w, b, m: layer_norm(one_pass)(x, w, b, 1e-5) @ m)
faulty("eps outside", norm_linear, "float32", lambda x, w, b, m: layer_norm(root=eps_outside)(x, w, b, 1e-5) @ m)
faulty("bias left out", norm_linear.gradient, THREE, widened(lambda dy, x, w, b, m: norm_linear_grad(dy, x, w, 0, m)))

correct("sum in its own dtype", add_norm, THREE, lambda x, r, w, eps: rms_norm()(x + r, w, eps))
correct("as for rms_norm", add_norm.gradient, THREE, add_norm_grad())
correct("split K", gated, THREE, gated_kernel(split_k))
correct("products in half", gated, "bfloat16", gated_kernel(through="bfloat16"))
correct("as written", gated.gradient, THREE, gated_grad())
correct("online", masked_softmax, THREE, masked(online_softmax))
correct("from the output", masked_softmax.gradient, THREE, masked_grad())
correct("by logsumexp", capped_loss, THREE, capped())
correct("by logsumexp", capped_loss.gradient, THREE, capped_grad())
correct(
    "rows in their own dtype", norm_linear, THREE, lambda x, w, b, m: widened(np.matmul)(layer_norm()(x, w, b, 1e-5), m)
)
correct("from the unit row", norm_linear.gradient, THREE, widened(norm_linear_grad))
