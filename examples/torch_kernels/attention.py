"""Blocked causal attention with scale 0.5, for heads of size 64 only, with a backward pass."""

import math

import torch

import opsem

SCALE, BLOCK = 0.5, 32


def reference(q, k, v):
    length = q.shape[-2]
    is_seen = torch.ones(length, length, dtype=torch.bool).tril()
    return (q @ k.transpose(-2, -1) * SCALE).masked_fill(~is_seen, -math.inf).softmax(-1) @ v


def blocks(q, k):
    """For each block of keys: its place, the queries that see some of it, and their scores."""
    assert q.shape[-1] == 64
    for start in range(0, k.shape[-2], BLOCK):
        keys, rows = (..., slice(start, start + BLOCK), slice(None)), (..., slice(start, None), slice(None))
        scores = q[rows] @ k[keys].mT * SCALE
        yield keys, rows, scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)


class Attention(torch.autograd.Function):
    @staticmethod
    def gather(total, part):
        total += part

    @staticmethod
    def forward(ctx, q, k, v):
        peak, mass, out = torch.full_like(q[..., :1], -math.inf), torch.zeros_like(q[..., :1]), torch.zeros_like(v)
        for keys, rows, scores in blocks(q, k):
            higher = torch.maximum(peak[rows], scores.amax(-1, keepdim=True))
            shift = torch.where(higher == -math.inf, 0, higher)
            shares, fading = (scores - shift).exp(), (peak[rows] - shift).exp()
            mass[rows] = mass[rows] * fading + shares.sum(-1, keepdim=True)
            out[rows] = out[rows] * fading + shares @ v[keys]
            peak[rows] = higher
        out /= mass
        ctx.save_for_backward(q, k, v, out, peak, mass)
        return out

    @classmethod
    def backward(cls, ctx, dy):
        q, k, v, out, peak, mass = ctx.saved_tensors
        to_q, to_k, to_v = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        along = (dy * out).sum(-1, keepdim=True)
        for keys, rows, scores in blocks(q, k):
            shares = (scores - peak[rows]).exp() / mass[rows]
            to_scores = shares * (dy[rows] @ v[keys].mT - along[rows]) * SCALE
            to_k[keys], to_v[keys] = to_scores.mT @ q[rows], shares.mT @ dy[rows]
            cls.gather(to_q[rows], to_scores @ k[keys])
        return to_q, to_k, to_v


class Faulty(Attention):
    """In the gradient of q, each block of keys replaces the one before, so it is right up to 32 positions."""

    @staticmethod
    def gather(total, part):
        total.copy_(part)


kernel, faulty = Attention.apply, Faulty.apply
example = [torch.randn(2, 3, 5, 64) for _ in "qkv"]


def check(kernel, **options):
    return opsem.check(
        reference, kernel, example=example, gradients=True, sizes=dict.fromkeys("qv", (..., 64)), **options
    )


if __name__ == "__main__":
    print(check(kernel), check(faulty, raise_exception=False, save=None), sep="\n\n")
