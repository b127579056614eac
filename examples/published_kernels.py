"""Two of Liger's Triton kernels, unmodified: one has a fault, and the other is proved. It needs no GPU.

pip install --no-deps liger-kernel==0.8.7 packaging
python examples/published_kernels.py
"""

import torch
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

import opsem


def group_norm(x, weight, bias):
    return torch.nn.functional.group_norm(x, 2, weight, bias)


def liger_group_norm(x, weight, bias):
    return LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], 2, 1e-5)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def liger_rms_norm(x, weight):
    return LigerRMSNormFunction.apply(x, weight, 1e-6)


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    example = [torch.randn(shape, device=device) for shape in [(3, 4, 10), 4, 4]]
    report = opsem.check(group_norm, liger_group_norm, example=example, save=None, raise_exception=False)
    assert not report.ok, "its variance is E[x²] - E[x]², which cancels"
    print(report, end="\n\n")
    example = torch.randn(8, 100), torch.randn(100)
    print(opsem.verify(rms_norm, liger_rms_norm, example=example))
