"""Launchers of liger-kernel 0.8.5, each with a PyTorch reference and an example. The references are model-written.

pip install --no-deps liger-kernel==0.8.5
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Case(NamedTuple):
    reference: Callable
    kernel: Callable
    example: tuple
    options: dict = {}  # noqa: RUF012


def liger(module, name):
    return getattr(import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


def rms(x, eps=1e-6):
    wide = x.float() if x.dtype != torch.float64 else x
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope(q, k, cos, sin):
    return tuple(rotated(x, cos, sin) for x in (q, k))


def liger_rope(q, k, cos, sin):
    return liger("rope", "Rope")(q, k, cos.repeat(1, 2)[None], sin.repeat(1, 2)[None])


def sparsemax(x):
    ordered = x.sort(-1, descending=True).values
    counts = torch.arange(1, x.shape[-1] + 1)
    return (x - ((ordered.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)).clamp(min=0)


def jsd(x, y):
    log_q, log_p = x.log_softmax(-1), y.log_softmax(-1)
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2 / len(x)


def cases(dtype=torch.float32):
    torch.manual_seed(0)

    def r(*shape):
        return torch.randn(shape).to(dtype)

    x, w, labels, spoils_dy = r(6, 40), r(40), torch.randint(40, (6,)), {"overwrites": ["dy"]}
    return {
        "softmax": Case(lambda x: x.softmax(-1), liger("softmax", "Softmax"), (x,)),
        "relu_squared": Case(lambda x: x.relu() ** 2, liger("relu_squared", "ReLUSquared"), (x,)),
        "swiglu": Case(
            lambda a, b: F.silu(a) * b, liger("swiglu", "SiLUMul"), (x, r(6, 40)), {"overwrites": ["a", "b"]}
        ),
        "geglu": Case(
            lambda a, b: F.gelu(a, approximate="tanh") * b,
            liger("geglu", "GELUMul"),
            (x, r(6, 40)),
            {"overwrites": ["a", "b"]},
        ),
        "rms_norm": Case(
            lambda x, w: rms(x) * w, lambda x, w: liger("rms_norm", "RMSNorm")(x, w, 1e-6), (x, w), spoils_dy
        ),
        "add_rms_norm": Case(
            lambda x, r, w: (rms(x + r) * w, x + r),
            lambda x, r, w: liger("fused_add_rms_norm", "FusedAddRMSNorm")(x, r, w, 1e-6),
            (x, r(6, 40), w),
        ),
        "modulated_rms_norm": Case(
            lambda x, w, scale, shift: rms(x) * w * (1 + scale) + shift,
            lambda x, w, scale, shift: liger("modulated_rms_norm", "ModulatedRMSNorm")(x, w, scale, shift, 1e-6),
            (x, w, r(6, 40), r(6, 40)),
            spoils_dy,
        ),
        "layer_norm": Case(
            lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            lambda x, w, b: liger("layer_norm", "LayerNorm")(x, w, b, 1e-5),
            (x, w, r(40)),
        ),
        "group_norm": Case(
            lambda x, w, b: F.group_norm(x, 2, w, b),
            lambda x, w, b: liger("group_norm", "GroupNorm")(x, w, b, x.shape[1], 2, 1e-5),
            (r(3, 4, 10), r(4), r(4)),
        ),
        "poly_norm": Case(
            lambda x, w, b: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b,
            liger("poly_norm", "PolyNorm"),
            (x, r(3), r()),
            {**spoils_dy, "sizes": {"w": (3,)}},
        ),
        "dyt": Case(
            lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
            liger("dyt", "DyT"),
            (x, r(1), w, r(40)),
        ),
        "rope": Case(
            rope,
            liger_rope,
            (r(2, 4, 5, 16), r(2, 3, 5, 16), r(5, 8), r(5, 8)),
            {"keep_equal": True, "no_grad": ["cos", "sin"], "overwrites": ["q", "k", "dy0", "dy1"]},
        ),
        "cross_entropy": Case(
            lambda x, labels: F.cross_entropy(x, labels, reduction="sum"),
            lambda x, labels: liger("cross_entropy", "CrossEntropy")(x, labels, None, -100, 0.0, 0.0, "sum")[0],
            (x, labels),
            {"overwrites": ["x"]},
        ),
        "kl_div": Case(
            lambda x, y: F.kl_div(x, y, reduction="sum", log_target=True),
            lambda x, y: liger("kl_div", "KLDivLoss")(x, y, "sum", True),
            (x, r(6, 40)),
            {"no_grad": ["y"]},
        ),
        "tvd": Case(
            lambda p, q: (p - q).abs() / 2,
            lambda p, q: liger("tvd", "TVDLoss")(p, q, None, "none"),
            (x, r(6, 40)),
            {"no_grad": ["q"]},
        ),
        "jsd": Case(
            jsd,
            lambda x, y: liger("jsd", "JSD")(x.log_softmax(-1), y.log_softmax(-1)),
            (x, r(6, 40)),
            {"no_grad": ["y"]},
        ),
        "sparsemax": Case(sparsemax, lambda x: liger("sparsemax", "Sparsemax")(x, -1), (x,)),
        "gate_up_silu": Case(
            lambda y: F.silu(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :],
            liger("swiglu", "FusedGateUpSiLUMul"),
            (x,),
        ),
        "mhc_pre": Case(
            lambda x, h: (x * h[..., None]).sum(-2), liger("mhc", "MHCPre"), (r(2, 3, 4, 24), r(2, 3, 4).float())
        ),
        "linear_cross_entropy": Case(
            lambda x, w, labels: F.cross_entropy(x @ w.T, labels),
            lambda x, w, labels: liger("fused_linear_cross_entropy", "FusedLinearCrossEntropy")(x, w, labels)[0],
            (r(6, 12), r(40, 12), labels),
        ),
    }
