"""Short PyTorch references of the kinds that people write kernels for. A model wrote them all.

Each entry makes a function or a module, and its example arguments. FIRST was written before the importer.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

randn, rand = torch.randn, torch.rand


def labels(classes, *shape):
    return torch.randint(classes, shape)


class Fused(nn.Module):
    """Layers, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, nn.Parameter(layer) if isinstance(layer, torch.Tensor) else layer)

    def forward(self, x):
        return self.function(self, x)


def llama_rms_norm(x, weight, eps):
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    return weight * h.to(x.dtype)


def new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def silu_and_mul(x):
    d = x.shape[-1] // 2
    return F.silu(x[..., :d]) * x[..., d:]


def causal_attention(q, k, v):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    mask = torch.triu(torch.ones(q.size(-2), k.size(-2), dtype=torch.bool), diagonal=1)
    return scores.masked_fill(mask, float("-inf")).softmax(-1) @ v


def rotary(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-b, a), dim=-1) * sin


def focal_loss(logits, target):
    p = torch.sigmoid(logits)
    loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return (loss * (1 - (p * target + (1 - p) * (1 - target))) ** 2).mean()


def exclusive_cumsum(x):
    return torch.cat((torch.zeros_like(x[:, :1]), x.cumsum(1)[:, :-1]), dim=1)


def shifted_cross_entropy(logits, target):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), target[:, 1:].reshape(-1))


FIRST = {
    "new_gelu": lambda: (new_gelu, [randn(4, 8)]),
    "mish": lambda: (F.mish, [randn(4, 8)]),
    "selu": lambda: (torch.selu, [randn(4, 8)]),
    "hardswish": lambda: (nn.Hardswish(), [randn(4, 8)]),
    "leaky_relu": lambda: (lambda x, slope: F.leaky_relu(x, slope), [randn(4, 8), 0.01]),
    "softplus": lambda: (nn.Softplus(), [randn(4, 8)]),
    "silu_and_mul": lambda: (silu_and_mul, [randn(4, 8)]),
    "log_softmax": lambda: (lambda x: torch.log_softmax(x, dim=1), [randn(4, 8)]),
    "llama_rms_norm": lambda: (llama_rms_norm, [randn(2, 3, 8), randn(8), 1e-6]),
    "layer_norm_3_axes": lambda: (nn.LayerNorm((3, 4, 5)), [randn(2, 3, 4, 5)]),
    "batch_norm": lambda: (nn.BatchNorm2d(3), [randn(2, 3, 4, 5)]),
    "group_norm": lambda: (nn.GroupNorm(2, 6), [randn(2, 6, 4, 5)]),
    "instance_norm": lambda: (nn.InstanceNorm2d(3), [randn(2, 3, 4, 5)]),
    "l2_normalise": lambda: (lambda x: x / torch.norm(x, p=2, dim=1, keepdim=True), [randn(4, 8)]),
    "shifted_cross_entropy": lambda: (shifted_cross_entropy, [randn(2, 5, 7), labels(7, 2, 5)]),
    "huber": lambda: (F.smooth_l1_loss, [randn(4, 8), randn(4, 8)]),
    "kl_div": lambda: (lambda p, q: F.kl_div(torch.log(p), q, reduction="batchmean"), [rand(4, 8), rand(4, 8)]),
    "cosine_loss": lambda: (lambda a, b: (1 - F.cosine_similarity(a, b, dim=1)).mean(), [randn(4, 8), randn(4, 8)]),
    "triplet": lambda: (nn.TripletMarginLoss(), [randn(4, 8), randn(4, 8), randn(4, 8)]),
    "focal_loss": lambda: (focal_loss, [randn(4, 8), rand(4, 8)]),
    "min_over_axis": lambda: (lambda x: torch.min(x, dim=1)[0], [randn(3, 4, 5)]),
    "argmin": lambda: (lambda x: torch.argmin(x, dim=1), [randn(3, 4, 5)]),
    "exclusive_cumsum": lambda: (exclusive_cumsum, [randn(4, 8)]),
    "cumprod": lambda: (lambda x: torch.cumprod(x, dim=1), [randn(4, 8)]),
    "std": lambda: (lambda x: x.std(dim=(1, 2)), [randn(3, 4, 5)]),
    "transposed_matmul": lambda: (lambda a, b: torch.matmul(a.T, b.T), [randn(4, 5), randn(6, 4)]),
    "einsum": lambda: (lambda a, b: torch.einsum("bijl,lk->bijk", a, b), [randn(2, 3, 4, 5), randn(5, 6)]),
    "triangular_matmul": lambda: (lambda a, b: torch.tril(a @ b), [randn(4, 4), randn(4, 4)]),
    "diagonal_matmul": lambda: (lambda d, b: torch.diag(d) @ b, [randn(4), randn(4, 5)]),
    "causal_attention": lambda: (causal_attention, [randn(2, 3, 5, 4), randn(2, 3, 5, 4), randn(2, 3, 5, 4)]),
    "rotary": lambda: (rotary, [randn(2, 5, 8), randn(5, 8), randn(5, 8)]),
    "embedding": lambda: (lambda ids, table: F.embedding(ids, table) * 8.0, [labels(9, 2, 5), randn(9, 4)]),
    "max_pool_dilated": lambda: (nn.MaxPool2d(2, stride=2, padding=1, dilation=3), [randn(2, 3, 9, 10)]),
    "avg_pool3d": lambda: (nn.AvgPool3d(3, stride=2, padding=1), [randn(2, 3, 6, 7, 8)]),
    "depthwise_conv": lambda: (nn.Conv2d(4, 4, 3, padding=1, groups=4), [randn(2, 4, 6, 7)]),
    "dilated_conv1d": lambda: (nn.Conv1d(3, 4, 3, stride=3, dilation=4, bias=False), [randn(2, 3, 20)]),
    "transposed_conv3d": lambda: (nn.ConvTranspose3d(2, 4, 3, 2, 1, output_padding=1), [randn(2, 2, 3, 4, 5)]),
    "conv_relu_bias": lambda: (
        Fused(lambda m, x: torch.relu(m.conv(x)) + m.bias, conv=nn.Conv2d(3, 4, 3), bias=randn(4, 1, 1)),
        [randn(2, 3, 8, 8)],
    ),
    "gemm_clamp_logsumexp": lambda: (
        Fused(lambda m, x: torch.logsumexp((m.linear(x) * 2).clamp(-1, 1), 1, keepdim=True), linear=nn.Linear(8, 6)),
        [randn(4, 8)],
    ),
    "conv_pool_mean": lambda: (
        Fused(
            lambda m, x: m.pool(F.gelu(m.conv(x))).squeeze(-1).squeeze(-1),
            conv=nn.Conv2d(3, 4, 3),
            pool=nn.AdaptiveAvgPool2d(1),
        ),
        [randn(2, 3, 8, 8)],
    ),
}
