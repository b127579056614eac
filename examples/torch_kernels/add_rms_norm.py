"""Fused add and RMSNorm that returns None, writes two of its inputs, and may have no weight."""

import torch
import torch.nn.functional as F

import opsem


def reference(x, residual, weight, eps):
    total = x + residual
    return F.rms_norm(total, total.shape[-1:], weight, eps), total


def kernel(x, residual, weight, eps):
    total = x.float() + residual.float()
    residual.copy_(total)
    total *= (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    x.copy_(total if weight is None else total * weight)


def faulty(x, residual, weight, eps):
    """Without a weight, it leaves the residual as it was."""
    kernel(x, residual.clone() if weight is None else residual, weight, eps)


example = (torch.randn(4, 8), torch.randn(4, 8), torch.randn(8), 1e-6)
also = {"weight": [None]}


def check(kernel, **options):
    return opsem.check(
        reference,
        kernel,
        example=example,
        also=also,
        dtypes=["float32", "bfloat16"],
        inplace=["x", "residual"],
        **options,
    )


if __name__ == "__main__":
    print(check(kernel), check(faulty, raise_exception=False, save=None), sep="\n\n")
