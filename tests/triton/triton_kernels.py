"""Right Triton kernels in the usual styles, each with its launcher."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def _add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(out + at, tl.load(x + at, mask=inside) + tl.load(y + at, mask=inside), mask=inside)


def add(x, y):
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    _add[(triton.cdiv(x.numel(), 128),)](x, y, out, x.numel(), BLOCK=128)
    return out


@triton.jit
def _softmax(x, out, width, row_step, step, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_step + columns * step, mask=columns < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(out + row * width + columns, weights / tl.sum(weights, 0), mask=columns < width)


def softmax(x):
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _softmax[(rows,)](x, out, width, x.stride(0), x.stride(1), BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def _online_softmax(x, out, width, BLOCK: tl.constexpr):
    start = tl.program_id(0) * width
    top, total = -float("inf"), 0.0
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + columns, mask=columns < width, other=-float("inf"))
        higher = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 0)
        top = higher
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + columns, mask=columns < width)
        tl.store(out + start + columns, tl.exp(values - top) / total, mask=columns < width)


def online_softmax(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    _online_softmax[(x.shape[0],)](x, out, x.shape[1], BLOCK=32)
    return out


@triton.jit
def _rms_norm(x, weight, out, width, eps, BLOCK: tl.constexpr):
    start = tl.program_id(0) * width
    squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + columns, mask=columns < width, other=0.0).to(tl.float32)
        squares += values * values
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / width + eps)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + columns, mask=columns < width).to(tl.float32)
        gain = tl.load(weight + columns, mask=columns < width)
        tl.store(out + start + columns, values * scale * gain, mask=columns < width)


def rms_norm(x, weight):
    x, weight = x.contiguous(), weight.contiguous()
    out = torch.empty_like(x)
    _rms_norm[(x.shape[0],)](x, weight, out, x.shape[1], 1e-5, BLOCK=32)
    return out


@triton.jit
def _layer_norm(x, weight, bias, out, width, eps, BLOCK: tl.constexpr):
    x += tl.program_id(0) * width
    out += tl.program_id(0) * width
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        sums += tl.load(x + columns, mask=columns < width, other=0.0)
    mean = tl.sum(sums, 0) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        centred = tl.where(columns < width, tl.load(x + columns, mask=columns < width) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares, 0) / width + eps)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        normal = (tl.load(x + columns, mask=inside) - mean) * scale
        shifted = normal * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
        tl.store(out + columns, shifted, mask=inside)


def layer_norm(x, weight, bias):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    out = torch.empty_like(x)
    _layer_norm[(x.shape[0],)](x, weight, bias, out, x.shape[1], 1e-5, BLOCK=32)
    return out


@triton.jit
def _cross_entropy(logits, labels, losses, classes, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(logits + row * classes + columns, mask=columns < classes, other=-float("inf"))
    top = tl.max(values, 0)
    chosen = tl.load(logits + row * classes + tl.load(labels + row))
    tl.store(losses + row, top + tl.log(tl.sum(tl.exp(values - top), 0)) - chosen)


def cross_entropy(logits, labels):
    logits, labels = logits.contiguous(), labels.contiguous()
    rows, classes = logits.shape
    losses = logits.new_empty(rows)
    _cross_entropy[(rows,)](logits, labels, losses, classes, BLOCK=triton.next_power_of_2(classes))
    return losses


@triton.autotune(
    [triton.Config({"ROWS": 16, "COLUMNS": 32, "GROUP": 4}), triton.Config({"ROWS": 32, "COLUMNS": 16, "GROUP": 2})],
    key=["m", "n"],
)
@triton.jit
def _matmul(a, b, c, m, n, k, am, ak, bk, bn, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    program = tl.program_id(0)
    across = GROUP * tl.cdiv(n, COLUMNS)
    top = program // across * GROUP
    height = min(tl.cdiv(m, ROWS) - top, GROUP)
    rows = (top + program % across % height) * ROWS + tl.arange(0, ROWS)
    columns = program % across // height * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, 16)
    left = a + (rows % m)[:, None] * am + inner[None, :] * ak
    right = b + inner[:, None] * bk + (columns % n)[None, :] * bn
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(k, 16)):
        x = tl.load(left, mask=inner[None, :] < k - step * 16, other=0.0)
        y = tl.load(right, mask=inner[:, None] < k - step * 16, other=0.0)
        total = tl.dot(x, y, total, input_precision="ieee")
        left += 16 * ak
        right += 16 * bk
    tl.store(c + rows[:, None] * n + columns[None, :], total, mask=(rows[:, None] < m) & (columns[None, :] < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)

    def grid(meta):
        return (triton.cdiv(m, meta["ROWS"]) * triton.cdiv(n, meta["COLUMNS"]),)

    _matmul[grid](a, b, c, m, n, k, *a.stride(), *b.stride())
    return c


@triton.jit
def _attention(q, k, v, out, length, scale, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(1) * length * DEPTH
    rows, depths = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    own = start + rows[:, None] * DEPTH + depths[None, :]
    queries = tl.load(q + own, mask=rows[:, None] < length, other=0.0)
    top = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, DEPTH], tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        theirs = start + columns[:, None] * DEPTH + depths[None, :]
        keys = tl.load(k + theirs, mask=columns[:, None] < length, other=0.0)
        values = tl.load(v + theirs, mask=columns[:, None] < length, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top = higher
    tl.store(out + own, mixed / total[:, None], mask=rows[:, None] < length)


def causal_attention(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    heads, length, depth = q.shape
    assert depth == 16 and q.shape == k.shape == v.shape
    out = torch.empty_like(q)
    _attention[(triton.cdiv(length, 16), heads)](q, k, v, out, length, 0.25, DEPTH=16, BLOCK=16)
    return out


def _attention_reference(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)


def references():
    """For the name of each launcher, what it should compute and an example."""
    torch.manual_seed(0)
    x, row, heads = torch.randn(5, 40), torch.randn(40), torch.randn(2, 20, 16)
    return {
        "add": (lambda x, y: x + y, (row, -row)),
        "softmax": (lambda x: x.softmax(-1), (x,)),
        "online_softmax": (lambda x: x.softmax(-1), (x,)),
        "rms_norm": (lambda x, w: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * w, (x, row)),
        "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), (x, row, -row)),
        "cross_entropy": (lambda x, labels: x.logsumexp(-1) - x.gather(1, labels[:, None])[:, 0], (x, torch.arange(5))),
        "matmul": (lambda a, b: a @ b, (x, torch.randn(40, 7))),
        "causal_attention": (_attention_reference, (heads, -heads, 2 * heads)),
    }
