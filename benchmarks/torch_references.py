"""Short PyTorch references of the kinds that people write kernels for. A model wrote them all.

Each entry makes a function or a module, and its example arguments. FIRST was written before the importer, and each
later set after the one before it had been made to work.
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


def masked_mean(x, lengths):
    mask = torch.arange(x.size(1))[None, :] < lengths[:, None]
    return (x * mask.unsqueeze(-1)).sum(1) / lengths.clamp(min=1).unsqueeze(-1)


def repeat_kv_attention(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
    return torch.einsum(
        "bhqk,bhkd->bhqd", torch.softmax(torch.einsum("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5, -1), v
    )


def quantise_rows(x):
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-8) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def router(logits):
    weights, experts = torch.topk(logits.softmax(-1), 2, dim=-1)
    return weights / weights.sum(-1, keepdim=True), experts


def interleaved_rotary(x, angles):
    even, odd = x[..., 0::2], x[..., 1::2]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def adam_step(p, grad, m, v, lr):
    m.mul_(0.9).add_(grad, alpha=0.1)
    v.mul_(0.999).addcmul_(grad, grad, value=0.001)
    p.addcdiv_(m, v.sqrt() + 1e-8, value=-lr)


def dice_loss(logits, target):
    p = logits.softmax(1)
    hot = F.one_hot(target, logits.shape[1]).permute(0, 3, 1, 2).to(p.dtype)
    return 1 - (2 * (p * hot).sum((0, 2, 3)) + 1).div((p + hot).sum((0, 2, 3)) + 1).mean()


def jensen_shannon(a, b):
    p, q = a.log_softmax(-1), b.log_softmax(-1)
    m = torch.logaddexp(p, q) - math.log(2)
    return 0.5 * (F.kl_div(m, p, reduction="sum", log_target=True) + F.kl_div(m, q, reduction="sum", log_target=True))


def info_nce(a, b):
    logits = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T / 0.07
    return F.cross_entropy(logits, torch.arange(a.shape[0]))


def manual_group_norm(x, weight, bias):
    n, c, h, w = x.shape
    g = x.view(n, 2, -1)
    g = (g - g.mean(-1, keepdim=True)) / (g.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt()
    return g.view(n, c, h, w) * weight.view(1, -1, 1, 1) + bias.view(1, -1, 1, 1)


def sliding_window_scores(scores):
    i = torch.arange(scores.size(-1))
    distance = i[:, None] - i[None, :]
    scores = 30 * torch.tanh(scores / 30) - 0.5 * distance.abs()
    return torch.where((distance >= 0) & (distance < 3), scores, torch.finfo(scores.dtype).min).softmax(-1)


def gru_gates(x, h, w, u):
    (xr, xz, xn), (hr, hz, hn) = F.linear(x, w).chunk(3, 1), F.linear(h, u).chunk(3, 1)
    z = torch.sigmoid(xz + hz)
    return torch.lerp(torch.tanh(xn + torch.sigmoid(xr + hr) * hn), h, z)


def segment_mean(x, ids):
    total = torch.zeros(4, x.size(1), dtype=x.dtype).index_add_(0, ids, x)
    return total / torch.zeros(4, dtype=x.dtype).scatter_add_(0, ids, torch.ones_like(x[:, 0])).clamp_min(1)[:, None]


def shift_tokens(x):
    out = torch.zeros_like(x)
    out[:, 1:] = x[:, :-1]
    out[out < 0] = 0
    return out


def token_log_probabilities(logits, target):
    picked = logits.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    return picked - logits.logsumexp(-1)


SECOND = {
    "prelu": lambda: (nn.PReLU(3), [randn(2, 3, 5)]),
    "softsign_tanhshrink": lambda: (lambda x: F.softsign(x) + F.tanhshrink(x) + F.logsigmoid(x), [randn(1, 16)]),
    "glu": lambda: (lambda x: F.glu(x, 1) * F.celu(x[:, : x.size(1) // 2]), [randn(3, 8, 2)]),
    "squared_relu": lambda: (lambda x: torch.square(F.relu6(x)), [randn(4, 8)]),
    "snake": lambda: (lambda x, alpha: x + torch.sin(alpha * x) ** 2 / alpha, [randn(2, 3, 5), rand(1, 3, 1) + 1]),
    "gem_pool": lambda: (
        lambda x, p: F.avg_pool2d(x.clamp(min=1e-6).pow(p), (x.size(-2), x.size(-1))).pow(1 / p),
        [rand(2, 3, 4, 5), 3.0],
    ),
    "frobenius": lambda: (lambda x: x / torch.norm(x, p="fro"), [randn(2, 3, 4, 5)]),
    "rms_norm_module": lambda: (nn.RMSNorm(8), [randn(2, 3, 8)]),
    "batch_norm_eval": lambda: (nn.BatchNorm1d(5).eval(), [randn(4, 5)]),
    "local_response_norm": lambda: (nn.LocalResponseNorm(3), [randn(2, 5, 4, 3)]),
    "manual_group_norm": lambda: (manual_group_norm, [randn(2, 6, 3, 4), randn(6), randn(6)]),
    "masked_mean": lambda: (masked_mean, [randn(3, 5, 4), torch.tensor([5, 2, 3])]),
    "weighted_cross_entropy": lambda: (
        lambda x, y, w: F.cross_entropy(x, y, w, label_smoothing=0.1),
        [randn(2, 5, 3, 4), labels(5, 2, 3, 4), rand(5)],
    ),
    "binary_cross_entropy": lambda: (nn.BCELoss(), [rand(4, 8), rand(4, 8)]),
    "hinge": lambda: (lambda p, t: torch.clamp(1 - p * t, min=0).mean(), [randn(4, 8), labels(2, 8).float() * 2 - 1]),
    "dice_loss": lambda: (dice_loss, [randn(2, 3, 4, 5), labels(3, 2, 4, 5)]),
    "jensen_shannon": lambda: (jensen_shannon, [randn(4, 8), randn(4, 8)]),
    "info_nce": lambda: (info_nce, [randn(4, 8), randn(4, 8)]),
    "token_log_probabilities": lambda: (token_log_probabilities, [randn(2, 5, 7), labels(7, 2, 5)]),
    "reverse_cumsum": lambda: (lambda x, mask: (x * mask).flip(1).cumsum(1).flip(1), [randn(4, 8), rand(4, 8) > 0.5]),
    "median": lambda: (lambda x: x - x.median(dim=1, keepdim=True).values, [randn(4, 7)]),
    "router": lambda: (router, [randn(4, 8)]),
    "quantise_rows": lambda: (quantise_rows, [randn(4, 8)]),
    "segment_mean": lambda: (segment_mean, [randn(6, 3), labels(4, 6)]),
    "shift_tokens": lambda: (shift_tokens, [randn(2, 5, 3)]),
    "adam_step": lambda: (adam_step, [randn(9), randn(9), randn(9), rand(9), 1e-3]),
    "baddbmm": lambda: (
        lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2),
        [randn(2, 3, 5), randn(2, 3, 4), randn(2, 4, 5)],
    ),
    "cdist": lambda: (torch.cdist, [randn(5, 3), randn(4, 3)]),
    "bilinear": lambda: (F.bilinear, [randn(4, 3), randn(4, 5), randn(2, 3, 5)]),
    "gru_gates": lambda: (gru_gates, [randn(2, 5), randn(2, 4), randn(12, 5), randn(12, 4)]),
    "repeat_kv_attention": lambda: (repeat_kv_attention, [randn(2, 4, 5, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8)]),
    "masked_sdpa": lambda: (
        F.scaled_dot_product_attention,
        [randn(1, 2, 5, 8), randn(1, 2, 6, 8), randn(1, 2, 6, 8), rand(5, 6) > 0.3],
    ),
    "sliding_window_scores": lambda: (sliding_window_scores, [randn(2, 6, 6)]),
    "interleaved_rotary": lambda: (interleaved_rotary, [randn(2, 5, 8), randn(5, 4)]),
    "causal_conv1d": lambda: (
        lambda x, w: F.silu(F.conv1d(F.pad(x, (w.size(-1) - 1, 0)), w.unsqueeze(1), groups=x.size(1))),
        [randn(2, 3, 7), randn(3, 4)],
    ),
    "reflect_conv_shuffle": lambda: (
        nn.Sequential(nn.Conv2d(2, 8, 3, padding=1, padding_mode="reflect"), nn.PixelShuffle(2)),
        [randn(2, 2, 5, 6)],
    ),
    "upsample_bilinear": lambda: (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [randn(2, 3, 4, 5)]),
    "transposed_conv_pool_sum": lambda: (
        Fused(
            lambda m, x: F.hardtanh(m.pool(m.norm(m.conv(x)))).sum(1, keepdim=True),
            conv=nn.ConvTranspose2d(4, 4, (3, 2), stride=2, groups=2, dilation=2),
            norm=nn.BatchNorm2d(4),
            pool=nn.MaxPool2d(3, 2, ceil_mode=True),
        ),
        [randn(2, 4, 4, 5)],
    ),
    "gemm_dropout_norm": lambda: (
        nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.Dropout(0.2), nn.GroupNorm(2, 8), nn.Softmax(1)).eval(),
        [randn(4, 3, 4)],
    ),
    "multi_head_attention": lambda: (
        Fused(lambda m, x: m.layer(x, x, x)[0], layer=nn.MultiheadAttention(8, 2, batch_first=True)),
        [randn(2, 5, 8)],
    ),
}


def layers(*steps, shape):
    """Modules and functions in a row, as in KernelBench's fusions."""
    held = {f"step{k}": step for k, step in enumerate(steps) if isinstance(step, nn.Module)}

    def forward(module, x):
        for k, step in enumerate(steps):
            x = getattr(module, f"step{k}", step)(x)
        return x

    return Fused(forward, **held), [randn(shape)]


def preference_loss(chosen, rejected, mask, beta=0.1):
    margin = ((chosen - rejected) * mask).sum(-1) / mask.sum(-1).clamp(min=1)
    return -F.logsigmoid(beta * margin).mean()


def z_loss(logits, target):
    keep = target != -100
    lse = logits.logsumexp(-1)
    picked = logits.gather(1, target.masked_fill(~keep, 0)[:, None])[:, 0]
    return torch.where(keep, lse - picked + 1e-4 * lse.square(), 0.0).sum() / keep.sum()


def linear_attention(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    state = torch.einsum("bnd,bne->bnde", k, v).cumsum(1)
    return torch.einsum("bnd,bnde->bne", q, state) / (q * k.cumsum(1)).sum(-1, keepdim=True)


def alibi_attention(q, k, v, slopes):
    n = q.shape[2]
    distance = (torch.arange(n)[None] - torch.arange(n)[:, None]).to(q.dtype)
    bias = slopes.view(-1, 1, 1) * distance + torch.full((n, n), -math.inf).triu(1)
    return F.softmax(q @ k.mT / q.shape[-1] ** 0.5 + bias, -1, dtype=torch.float32).to(q.dtype) @ v


def block_quantise(x):
    blocks = x.unflatten(-1, (-1, 4))
    scale = blocks.abs().max(-1, keepdim=True)[0] / 7 + 1e-6
    return (torch.round(blocks / scale) * scale).view_as(x)


def box_overlap(a, b):
    size = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    return size[..., 0] * size[..., 1]


def sparsemax(x):
    ordered = x.sort(-1, descending=True)[0]
    sums = ordered.cumsum(-1) - 1
    support = (ordered * torch.arange(1, x.size(-1) + 1) > sums).sum(-1, keepdim=True)
    return (x - sums.gather(-1, support - 1) / support).clamp(min=0)


def top_k_filter(logits):
    return logits.masked_fill(logits < logits.topk(3)[0][..., -1:], -math.inf).softmax(-1)


def complex_rotary(x, angles):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).type_as(x)


def mixture(x, experts, gates):
    return sum(gates[:, k, None] * F.gelu(x @ experts[k]) for k in range(experts.shape[0]))


def pearson(a, b):
    (sa, ma), (sb, mb) = torch.std_mean(a, 1, keepdim=True), torch.std_mean(b, 1, keepdim=True)
    return ((a - ma) * (b - mb) / (sa * sb)).sum(1) / (a.size(1) - 1)


THIRD = {
    "conv3d_softmax_pools": lambda: layers(
        nn.Conv3d(2, 4, 3), nn.Softmax(1), nn.MaxPool3d(2), nn.MaxPool3d(2), shape=(2, 2, 7, 8, 9)
    ),
    "conv_min_tanh": lambda: layers(
        nn.Conv2d(2, 4, 3), lambda x: torch.min(x, 1, keepdim=True)[0], torch.tanh, torch.tanh, shape=(2, 2, 6, 6)
    ),
    "conv_instance_divide": lambda: layers(
        nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4), lambda x: x / 2, shape=(2, 2, 6, 6)
    ),
    "transposed_norm_pool": lambda: layers(
        nn.ConvTranspose3d(2, 4, 3, 2, 1, 1), nn.LayerNorm(4), nn.AvgPool3d(2), F.gelu, shape=(2, 2, 2, 3, 2)
    ),
    "transposed1d": lambda: layers(nn.ConvTranspose1d(2, 3, 5, 2, 1, dilation=3, bias=False), shape=(2, 2, 8)),
    "separable": lambda: layers(nn.Conv2d(3, 6, (3, 1), groups=3), nn.Conv2d(6, 2, 1), shape=(2, 3, 6, 5)),
    "gemm_instance": lambda: layers(
        nn.Linear(6, 8), lambda x: x.unsqueeze(1).unsqueeze(1), nn.InstanceNorm2d(1), torch.squeeze, shape=(4, 6)
    ),
    "gemm_pool_sum": lambda: layers(
        nn.Linear(6, 8), lambda x: x.unsqueeze(1), nn.MaxPool1d(2), lambda x: x.squeeze(1).sum(1) * 0.5, shape=(4, 6)
    ),
    "gemm_bn_swish": lambda: layers(nn.Linear(6, 8), nn.BatchNorm1d(8), lambda x: x * torch.sigmoid(x), shape=(4, 6)),
    "gemm_detach": lambda: layers(nn.Linear(6, 6), lambda x: x.clone().detach() + x * 0.5, F.hardsigmoid, shape=(4, 6)),
    "conv_global_pool": lambda: layers(
        nn.Conv3d(2, 4, 2), nn.AdaptiveAvgPool3d(1), lambda x: x.view(x.size(0), -1).mean(1), shape=(2, 2, 4, 4, 4)
    ),
    "conv_subtract_mean": lambda: layers(
        nn.ConvTranspose2d(2, 3, 4, 2), lambda x: x - x.mean((2, 3), keepdim=True), nn.Mish(), shape=(2, 2, 3, 4)
    ),
    "avg_pool1d": lambda: layers(nn.AvgPool1d(4, 2, 1), shape=(2, 3, 12)),
    "lp_pool": lambda: layers(nn.LPPool2d(2, 2), shape=(2, 3, 6, 6)),
    "shrinks": lambda: layers(
        nn.Softshrink(0.2), nn.Hardshrink(0.1), nn.Threshold(0.3, -1), nn.Softmin(1), shape=(4, 8)
    ),
    "circular_pad": lambda: layers(
        nn.CircularPad2d(1), nn.ReplicationPad2d(1), nn.PixelUnshuffle(2), shape=(2, 3, 4, 6)
    ),
    "channel_shuffle": lambda: layers(nn.ChannelShuffle(2), nn.Upsample(scale_factor=2), shape=(2, 4, 3, 3)),
    "l1_normalise": lambda: (lambda x: x / torch.mean(torch.abs(x), dim=1, keepdim=True), [randn(4, 8)]),
    "matrix_scalar": lambda: (lambda a, s: a * s, [randn(4, 8), 3.14]),
    "matrix_vector": lambda: (torch.matmul, [randn(4, 8), randn(8, 1)]),
    "addmv_outer": lambda: (
        lambda a, x, y: torch.addmv(y, a, x) @ torch.outer(y, x),
        [randn(4, 8), randn(8), randn(4)],
    ),
    "tensordot": lambda: (lambda a, b: torch.tensordot(a, b, dims=2), [randn(2, 3, 4), randn(3, 4, 5)]),
    "narrow_cumsum": lambda: (
        lambda x: torch.cat((torch.zeros_like(x.select(1, 0).unsqueeze(1)), x.narrow(1, 0, x.size(1) - 1)), 1).cumsum(
            1
        ),
        [randn(4, 8)],
    ),
    "poisson_gaussian": lambda: (
        lambda x, y: F.poisson_nll_loss(x, y) + F.huber_loss(x, y) + F.soft_margin_loss(x, y) + F.l1_loss(x, y),
        [randn(4, 8), rand(4, 8)],
    ),
    "ranking": lambda: (F.margin_ranking_loss, [randn(8), randn(8), torch.sign(randn(8))]),
    "soft_labels": lambda: (F.cross_entropy, [randn(4, 8), rand(4, 8).softmax(1)]),
    "entropy": lambda: (lambda p: -torch.xlogy(p, p).sum(-1) + torch.special.entr(p).sum(-1), [rand(4, 8)]),
    "total_variation": lambda: (lambda x: x.diff(dim=-1).abs().mean() + x.diff(dim=-2).abs().mean(), [randn(2, 4, 5)]),
    "preference_loss": lambda: (preference_loss, [randn(4, 8), randn(4, 8), labels(2, 4, 8)]),
    "z_loss": lambda: (z_loss, [randn(4, 8), torch.tensor([1, -100, 7, 0])]),
    "linear_attention": lambda: (linear_attention, [randn(2, 5, 3), randn(2, 5, 3), randn(2, 5, 4)]),
    "alibi_attention": lambda: (alibi_attention, [randn(2, 3, 5, 4), randn(2, 3, 5, 4), randn(2, 3, 5, 4), rand(3)]),
    "grouped_sdpa": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        [randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8)],
    ),
    "block_quantise": lambda: (block_quantise, [randn(3, 8)]),
    "box_overlap": lambda: (box_overlap, [rand(5, 4), rand(3, 4)]),
    "sparsemax": lambda: (sparsemax, [randn(4, 8)]),
    "top_k_filter": lambda: (top_k_filter, [randn(4, 8)]),
    "complex_rotary": lambda: (complex_rotary, [randn(2, 5, 8), randn(5, 4)]),
    "mixture": lambda: (mixture, [randn(4, 5), randn(3, 5, 6), rand(4, 3)]),
    "pearson": lambda: (pearson, [randn(4, 8), randn(4, 8)]),
}
