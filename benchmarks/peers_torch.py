"""What an expert in PyTorch would write. A gradient calls the backward kernel, with no autograd round it."""

from functools import partial

import numpy as np
import torch
from kernel_cases import SPELT, assigned, box, ends, on_arrays, spaced
from torch.nn import functional

from opsem.differential.bindings import function_for, own_kernels

_LOOPS = ("varlen_attention", "paged_attention", "grouped_matmul")
BOUND = {name: function_for(name, "torch") for name in (*own_kernels("torch"), *SPELT, *_LOOPS)}

aten = torch.ops.aten
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.conv.fp32_precision = "ieee"  # on a GPU its default is TF32, which keeps 10 bits


def handed(case, stored, device):
    def one(x):
        tensor = (
            torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if x.dtype == "bfloat16" else torch.as_tensor(x)
        )
        tensor = tensor.to(device)
        return tensor.permute(*reversed(range(x.ndim))) if case.layout == "transposed" else case.viewed(tensor)

    return on_arrays(one, stored)


def taken(tensor):
    tensor = tensor.cpu()
    if tensor.dtype is torch.float8_e4m3fn:
        return tensor.view(torch.uint8).numpy().view("float8_e4m3fn")
    return tensor.view(torch.int16).numpy().view("bfloat16") if tensor.dtype is torch.bfloat16 else tensor.numpy()


def prepared(case, stored, device="cpu"):
    """The call to time."""
    kernel, args = globals().get(case.name) or KERNELS.get(case.name), handed(case, stored, device)
    return lambda: kernel(*args)


def _packed(x):
    return x.clone(memory_format=torch.contiguous_format)


def _copies(pieces):
    return [piece.clone() for piece in pieces]


def _range(count, like):
    return torch.arange(count, device=like.device)


def _by_autograd(forward, dy, *inputs):
    """On a GPU, where PyTorch picks among fused kernels and only autograd knows which."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(forward(*inputs), inputs, dy)


def sum_to(x, shape):
    return x.clone() if x.shape == shape else x.sum_to_size(shape).to(x.dtype)


def div_grad(dy, x, y):
    dx = dy / y
    return dx, (dx * x).sum_to_size(y.shape).div_(y).neg_()


def maximum_grad(dy, x, y):
    dx = (x - y).sign_().add_(1).mul_(dy).mul_(0.5)
    return dx, (dy - dx).sum_to_size(y.shape)


def max_axis_grad(dy, x, axis):
    ties = torch.eq(x, x.amax(axis, keepdim=True), out=torch.empty_like(x))
    return ties.mul_(dy.unsqueeze(axis) / ties.sum(axis, keepdim=True))


def tree_sum(x):
    while len(x) > 1:
        pairs = x[:-1:2] + x[1::2]
        x = torch.cat([pairs, x[-1:]]) if len(x) % 2 else pairs
    return x[0]


def mse_grad(dy, x, target):
    dx = aten.mse_loss_backward(dy, x, target, 1)
    return dx, -dx


def cross_entropy_grad(dy, x, labels):
    dx = torch.softmax(x, 1)
    return dx.scatter_add_(1, labels[:, None], dx.new_full((len(x), 1), -1)).mul_(dy / len(x))


def frob(a, b):
    a, b = (a.T, b.T) if a.T.is_contiguous() else (a, b)
    return torch.dot(a.view(-1), b.view(-1)) if a.is_contiguous() else (a * b).sum(dtype=a.dtype)


def place_grad(dy, x, update, start):
    inside = box(start, ends(start, update.shape))
    return assigned(dy.clone(), inside, 0), dy[inside].clone()


def pad(x, before, after, between, value):
    shape = [a + n + (n - 1) * b + c for n, a, b, c in zip(x.shape, before, between, after, strict=True)]
    return assigned(x.new_full(shape, value), spaced(x, before, between), x)


def tile_grad(dy, x, reps):
    return dy.reshape([n for pair in zip(reps, x.shape, strict=True) for n in pair]).sum([*range(0, 2 * x.ndim, 2)])


def copy_rows_to_tensor_grad(dy, x, rows, row):
    listed = rows.unique()
    return dy.index_fill(0, listed, 0), dy.index_select(0, listed).sum(0)


def _kept(x, lengths):
    """Which cells of the padded pieces, and of x, hold an element."""
    return _range(lengths.max(), x) < lengths[..., None], _range(x.shape[1], x) < lengths.sum(1, keepdim=True)


def split_padded(x, lengths):
    padded, used = _kept(x, lengths)
    return x.new_zeros(padded.shape).masked_scatter_(padded, x.masked_select(used))


def split_padded_grad(dy, x, lengths):
    padded, used = _kept(x, lengths)
    return x.new_zeros(x.shape).masked_scatter_(used, dy.masked_select(padded))


def _order(ids):
    return ids.to(torch.uint8).argsort(stable=True)


def partition_by(ids, values, shards):
    return list(values.index_select(0, _order(ids)).split(torch.bincount(ids, minlength=shards).tolist()))


def _merged(ids, parts):
    joined = torch.cat(parts)
    return torch.empty_like(joined).index_copy_(0, _order(ids), joined)


def lengths_partition(lengths, keys, values, shards):
    ids, count = keys % shards, len(lengths)
    counts = torch.bincount(
        ids * count + torch.repeat_interleave(lengths, output_size=len(keys)), minlength=shards * count
    )
    return list(counts.view(shards, count)), partition_by(ids, values, shards)


def one_hot(indices, depth):
    return torch.zeros(*indices.shape, depth, device=indices.device).scatter_(-1, indices[..., None], 1)


def weighted_one_hot(indices, weights, depth):
    return weights.new_zeros(*indices.shape, depth).scatter_(-1, indices[..., None], weights[..., None])


def batch_bucket_one_hot(x, lengths, boundaries):
    out, start = x.new_zeros(len(x), len(boundaries) + len(lengths)), 0
    for own, column in zip(boundaries.split(lengths.tolist()), x.T.contiguous(), strict=True):
        buckets = (torch.bucketize(column, own) + torch.bucketize(column, own, right=True)) >> 1
        out[:, start:].scatter_(1, buckets[:, None], 1)
        start += len(own) + 1
    return out


def segment_one_hot(lengths, indices, depth):
    out = torch.zeros(len(lengths), depth, device=indices.device)
    return assigned(out, (torch.repeat_interleave(lengths, output_size=len(indices)), indices), 1)


def padded_segment_one_hot(indices, ids, depth):
    counts = torch.bincount(ids)
    places = _range(len(ids), ids) - (counts.cumsum(0) - counts)[ids]
    return assigned(torch.zeros(len(counts), counts.max(), depth, device=ids.device), (ids, places, indices), 1)


def softmax_grad(dy, x, axis):
    return torch._softmax_backward_data(dy, torch.softmax(x, axis), axis, x.dtype)


def layer_norm_grad(dy, x, weight, bias, eps):
    _, mean, scale = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
    return aten.native_layer_norm_backward(dy, x, weight.shape, mean, scale, weight, bias, [True] * 3)


def rms_norm_grad(dy, x, weight, eps):
    if x.is_cuda:
        return _by_autograd(partial(BOUND["rms_norm"], eps=eps), dy, x, weight)
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scale = torch.rsqrt(norm * norm / len(weight) + eps)
    normal, dx = x * scale, dy * weight
    products = dy * normal
    dx.addcmul_(normal, (products @ weight)[..., None], value=-1 / len(weight))
    return dx.mul_(scale), products.sum_to_size(weight.shape)


def attention(q, k, v, causal):
    """The fused kernels need a contiguous last axis."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def attention_grad(dy, q, k, v, causal):
    dy, q, k, v = dy.contiguous(), q.contiguous(), k.contiguous(), v.contiguous()
    if q.is_cuda:
        return _by_autograd(partial(attention, causal=causal), dy, q, k, v)
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(dy, q, k, v, out, lse, 0.0, causal)


def rope(x, cos, sin):
    (a, b), out = x.chunk(2, -1), torch.empty_like(x)
    first, second = out.chunk(2, -1)
    torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
    torch.mul(b, cos, out=second).addcmul_(a, sin)
    return out


def rope_grad(dy, x, cos, sin):
    (a, b), (da, db) = x.chunk(2, -1), dy.chunk(2, -1)
    dcos, dsin = (da * a).addcmul_(db, b), (db * a).addcmul_(da, b, value=-1)
    return rope(dy, cos, -sin), dcos.sum_to_size(cos.shape), dsin.sum_to_size(sin.shape)


def max_pool2d_grad(dy, x, size, stride):
    _, places = functional.max_pool2d(x, size, stride, return_indices=True)
    return aten.max_pool2d_with_indices_backward(dy, x, size, stride, (0, 0), (1, 1), False, places)


def conv2d_grad(dy, x, w, stride, padding):
    return aten.convolution_backward(dy, x, w, None, stride, padding, (1, 1), False, (0, 0), 1, [True, True, False])[:2]


def grouped_matmul_grad(dy, x, w, sizes):
    groups = zip(x.split(sizes.tolist()), dy.split(sizes.tolist()), strict=True)
    return BOUND["grouped_matmul"](dy, w.mT, sizes), torch.stack([rows.T @ own for rows, own in groups])


KERNELS = {
    **BOUND,
    "broadcast_to": lambda x, shape: _packed(x.expand(shape)),
    "broadcast_to_grad": lambda dy, x, shape: sum_to(dy, x.shape),
    "sum_to_grad": lambda dy, x, shape: _packed(dy.expand(x.shape)),
    "add_grad": lambda dy, x, y: (dy.clone(), sum_to(dy, y.shape)),
    "sub_grad": lambda dy, x, y: (dy.clone(), -dy.sum_to_size(y.shape)),
    "mul_grad": lambda dy, x, y: (dy * y, (dy * x).sum_to_size(y.shape)),
    "where_grad": lambda dy, mask, x, y: (dy.where(mask, 0), torch.where(mask, 0, dy).sum_to_size(y.shape)),
    "sum_axis_grad": lambda dy, x, axis: _packed(dy.unsqueeze(axis).expand(x.shape)),
    "sum_axis_keep_grad": lambda dy, x, axis: _packed(dy.expand(x.shape)),
    "mean_axis_grad": lambda dy, x, axis: _packed((dy / x.shape[axis]).unsqueeze(axis).expand(x.shape)),
    "tree_sum_grad": lambda dy, x: _packed(dy.expand(x.shape)),
    "reshape": lambda x, shape: _packed(x).view(shape),
    "reshape_grad": lambda dy, x, shape: _packed(dy).view(x.shape),
    "permute": lambda x, perm: _packed(x.permute(perm)),
    "permute_grad": lambda dy, x, perm: _packed(dy.permute([*map(perm.index, range(x.ndim))])),
    "flip_grad": lambda dy, x, axis: dy.flip(axis),
    "window": lambda x, start, size: x[box(start, ends(start, size))].clone(),
    "window_grad": lambda dy, x, start, size: assigned(torch.zeros_like(x), box(start, ends(start, size)), dy),
    "concat_grad": lambda dy, x, y, axis: tuple(_copies(dy.split([x.shape[axis], y.shape[axis]], axis))),
    "strided_slice": lambda x, *slices: x[box(*slices)].clone(),
    "strided_slice_grad": lambda dy, x, *slices: assigned(torch.zeros_like(x), box(*slices), dy),
    "pad_grad": lambda dy, x, before, after, between, value: dy[spaced(x, before, between)].clone(),
    "dot_grad": lambda dy, x, y: (y * dy, x * dy),
    "frob_grad": lambda dy, a, b: (b * dy, a * dy),
    "mv_grad": lambda dy, w, x: (torch.outer(dy, x), dy @ w),
    "mtv_grad": lambda dy, w, g: (torch.outer(g, dy), w @ dy),
    "outer_grad": lambda dy, g, x: (dy @ x, g @ dy),
    "matmul_grad": lambda dy, a, b: (dy @ b.T, a.flatten(0, -2).T @ dy.flatten(0, -2)),
    "identity_grad": lambda dy, x: dy.clone(),
    "copy_rows_to_tensor": lambda x, rows, row: x.index_put((rows,), row),
    "gather_rows_grad": lambda dy, x, rows: x.new_zeros(x.shape).index_add_(0, rows, dy),
    "split": lambda x, lengths, axis: _copies(x.split(lengths.tolist(), axis)),
    "split_equal": lambda x, parts, axis: _copies(x.chunk(parts, axis)),
    "split_every": lambda x, length, axis: _copies(x.split(length, axis)),
    **dict.fromkeys(["split_grad", "split_equal_grad", "split_every_grad"], lambda dy, x, _, axis: torch.cat(dy, axis)),
    "partition": lambda keys, values, shards: partition_by(keys % shards, values, shards),
    "partition_by_grad": lambda dy, ids, values, shards: _merged(ids, dy),
    "partition_grad": lambda dy, keys, values, shards: _merged(keys % shards, dy),
    "lengths_partition_grad": lambda dy, lengths, keys, values, shards: _merged(keys % shards, dy),
    "gather_by_key": lambda keys, parts: _merged(keys % len(parts), parts),
    "gather_by_key_grad": lambda dy, keys, parts: partition_by(keys % len(parts), dy, len(parts)),
    "weighted_one_hot_grad": lambda dy, indices, *_: dy.gather(-1, indices[..., None])[..., 0],
    "batch_one_hot": lambda x, lengths, values: x.repeat_interleave(lengths, 1, output_size=len(values)).eq_(values),
    "sequence_one_hot": lambda indices, lengths, depth: one_hot(indices, depth),
    "log_softmax_grad": lambda dy, x, axis: torch._log_softmax_backward_data(dy, x.log_softmax(axis), axis, x.dtype),
    "logsumexp_grad": lambda dy, x, axis: torch.softmax(x, axis).mul_(dy.unsqueeze(axis)),
    "tempered_softmax": lambda x, t, axis: torch.softmax(x / t, axis),
    "tempered_softmax_grad": lambda dy, x, t, axis: softmax_grad(dy, x / t, axis).div_(t),
    "grouped_attention": attention,
    "grouped_attention_grad": attention_grad,
    "swiglu": lambda a, b: functional.silu(a).mul_(b),
    "swiglu_grad": lambda dy, a, b: (aten.silu_backward(dy, a).mul_(b), functional.silu(a).mul_(dy)),
    "cumsum_grad": lambda dy, x, axis: dy.flip(axis).cumsum_(axis).flip(axis),
    "gather_grad": lambda dy, x, indices, axis: torch.zeros_like(x).scatter_add_(axis, indices, dy),
    "scatter_add_grad": lambda dy, x, indices, updates, axis: (dy.clone(), dy.gather(axis, indices)),
    "avg_pool2d_grad": lambda dy, x, size, stride: aten.avg_pool2d_backward(dy, x, size, stride, 0, False, True, None),
    "relu_grad": lambda dy, x: aten.threshold_backward(dy, x, 0),
    "exp_grad": lambda dy, x: x.exp().mul_(dy),
    "log_grad": torch.div,
    "sqrt_grad": lambda dy, x: x.rsqrt().mul_(dy).mul_(0.5),
    "rsqrt_grad": lambda dy, x: x.rsqrt().div_(x).mul_(dy).mul_(-0.5),
    "sin_grad": lambda dy, x: x.cos().mul_(dy),
    "cos_grad": lambda dy, x: x.sin().mul_(dy).neg_(),
    "tanh_grad": lambda dy, x: aten.tanh_backward.grad_input(dy, y := x.tanh(), grad_input=y),
    "sigmoid_grad": lambda dy, x: aten.sigmoid_backward.grad_input(dy, y := x.sigmoid(), grad_input=y),
    "gelu_grad": aten.gelu_backward.default,
    "silu_grad": aten.silu_backward.default,
}
