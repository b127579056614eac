"""Laws that say what the operators of neural networks compute, each in terms of simpler ones."""

from opsem.proofs.theorems.positions import is_in
from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Real,
    Shape,
    Tensor,
    axis_of,
    have,
    implies,
    insert,
    primitives,
    remove,
    require,
    sum_over,
    tensor,
    theorem,
    where,
)
from opsem.spec.operators.attention import Alignment, attention, grouped_attention, rope
from opsem.spec.operators.broadcast import add, div, mul, sub
from opsem.spec.operators.convolution import avg_pool2d, conv2d, max_pool2d
from opsem.spec.operators.elementwise import (
    cos,
    exp,
    gelu,
    log,
    maximum,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    swiglu,
    tanh,
)
from opsem.spec.operators.indexing import gather, scatter_add
from opsem.spec.operators.layout import permute
from opsem.spec.operators.linear import matmul
from opsem.spec.operators.norms import layer_norm, rms_norm
from opsem.spec.operators.reductions import argmax, cumsum, max_axis, mean_axis, sum_axis
from opsem.spec.operators.softmax import softmax, tempered_softmax
from opsem.spec.operators.windows import concat, pad, window
from opsem.spec.theory.shapes import nonempty_axis


@theorem
def relu_parts(x: Tensor) -> Bool:
    """A number is its positive part less that of its negation, and its size is their sum."""
    return (sub(relu(x), relu(-x)) == x) & (add(relu(x), relu(-x)) == abs(x))


@theorem
def maximum_relu(x: Tensor, y: Tensor) -> Bool:
    """For equal shapes, the maximum is y, plus what x has over it."""
    require(x.shape == y.shape)
    return maximum(x, y) == add(y, relu(sub(x, y)))


@theorem
def log_exp(x: Tensor) -> Bool:
    """log undoes exp."""
    return log(exp(x)) == x


@theorem
def rsqrt_sqrt(x: Tensor) -> Bool:
    """The root squared is the number, and rsqrt is the root's reciprocal."""
    require(x > 0)
    return (mul(sqrt(x), sqrt(x)) == x) & (mul(rsqrt(x), sqrt(x)) == 0 * x + 1)


@theorem
def sin_cos(x: Tensor) -> Bool:
    """Their squares add up to 1."""
    return sin(x) ** 2 == 1 - cos(x) ** 2


@theorem
def tanh_sigmoid(x: Tensor) -> Bool:
    """tanh is a stretched sigmoid."""
    return tanh(x) == 2 * sigmoid(2 * x) - 1


@theorem
def gelu_parts(x: Tensor) -> Bool:
    """Like relu, gelu and silu split a number between itself and its negation."""
    return (sub(gelu(x), gelu(-x)) == x) & (sub(silu(x), silu(-x)) == x)


@theorem
def swiglu_gate(a: Tensor, b: Tensor) -> Bool:
    """swiglu is a·b, gated by the sigmoid of a."""
    require(a.shape == b.shape)
    return swiglu(a, b) == mul(mul(a, b), sigmoid(a))


@theorem
def tempered_softmax_cools(x: Tensor, temperature: Real, axis: Int) -> Bool:
    """The temperature undoes a scaling."""
    nonempty_axis(x, axis)
    require(temperature > 0)
    return tempered_softmax(x * temperature, temperature, axis) == softmax(x, axis)


@theorem
def argmax_first(x: Tensor, axis: Int, i: Index, k: Nat) -> Bool:
    """The maximum is at the argmax, and nowhere before it."""
    a = nonempty_axis(x, axis)
    require(is_in(i, remove(x.shape, a)))
    place, top = argmax(x, axis)[i], max_axis(x, axis)[i]
    return (x[insert(i, a, place)] == top) & implies(k < place, x[insert(i, a, k)] < top)


@theorem
def cumsum_last(x: Tensor, axis: Int) -> Bool:
    """A running sum ends in the whole sum."""
    a = nonempty_axis(x, axis)
    running = cumsum(x, axis)
    return sum_axis(x, axis) == tensor(remove(x.shape, a), lambda i: running[insert(i, a, x.shape[a] - 1)])


@theorem
def gather_scatter_add(x: Tensor, updates: Tensor, axis: Int) -> Bool:
    """With each element's own place for its index, gather copies and scatter_add adds."""
    a = axis_of(x, axis)
    require(updates.shape == x.shape)
    places = tensor(x.shape, lambda i: i[a])
    return (gather(x, places, axis) == x) & (scatter_add(x, places, updates, axis) == add(x, updates))


def _require_row(x: Tensor, weight: Tensor, eps: Real) -> None:
    (n,) = x.dims(1)
    require((n >= 1) & (weight.shape == [n]) & (eps > 0))


@theorem
def rms_norm_row(x: Tensor, weight: Tensor, eps: Real) -> Bool:
    """A row over the root of its mean square and eps."""
    _require_row(x, weight, eps)
    return rms_norm(x, weight, eps) == mul(div(x, sqrt(mean_axis(x**2, 0) + eps)), weight)


@theorem
def layer_norm_row(x: Tensor, weight: Tensor, bias: Tensor, eps: Real) -> Bool:
    """layer_norm is rms_norm of the row less its mean, plus the bias."""
    _require_row(x, weight, eps)
    require(bias.shape == x.shape)
    return layer_norm(x, weight, bias, eps) == add(rms_norm(sub(x, mean_axis(x, 0)), weight, eps), bias)


def _require_heads(q: Tensor, k: Tensor, v: Tensor, rank: int) -> None:
    require((q.rank == rank) & (k.rank == rank) & (v.rank == rank))
    require((k.shape[-1] == q.shape[-1]) & (v.shape[:-1] == k.shape[:-1]) & (k.shape >= 1))


@theorem
def attention_matrices(q: Tensor, k: Tensor, v: Tensor, scale: Real) -> Bool:
    """For one head, attention is softmax(scale·q·kᵀ)·v."""
    _require_heads(q, k, v, 2)
    return attention(q, k, v, False, scale=scale) == matmul(softmax(matmul(q, permute(k, [1, 0])) * scale, 1), v)


@theorem
def attention_default_scale(q: Tensor, k: Tensor, v: Tensor) -> Bool:
    """Unless it is given, the scale is 1/√d."""
    _require_heads(q, k, v, 2)
    return attention(q, k, v, False) == attention(q, k, v, False, scale=1 / primitives.sqrt(q.shape[1]))


@theorem
def attention_causal(q: Tensor, k: Tensor, v: Tensor, r: Nat, c: Nat, align: Alignment) -> Bool:
    """For one head, a causal query weighs just the keys up to its own place, and gives 0 if there are none."""
    _require_heads(q, k, v, 2)
    require((r < q.shape[0]) & (c < v.shape[1]))
    keys = k.shape[0]
    last = r + (keys - q.shape[0] if align == "end" else 0)

    def weight(s: Int) -> Real:
        return where(s <= last, primitives.exp(sum_over(q.shape[1], lambda t: q[r, t] * k[s, t])), 0)

    mean = sum_over(keys, lambda s: weight(s) * v[s, c]) / sum_over(keys, weight)
    return attention(q, k, v, True, scale=1, align=align)[r, c] == where(last >= 0, mean, 0)


@theorem
def grouped_attention_head(q: Tensor, k: Tensor, v: Tensor, size: Int, group: Nat, member: Nat) -> Bool:
    """Each head of a group attends to that group's keys and values."""
    _require_heads(q, k, v, 3)
    require((q.shape[0] == k.shape[0] * size) & (group < k.shape[0]) & (member < size))

    def head(x: Tensor, h: Int) -> Tensor:
        return tensor([x.shape[1], x.shape[2]], lambda i: x[h, i[0], i[1]])

    h = group * size + member
    have(h // (q.shape[0] // k.shape[0]) == group)
    return head(grouped_attention(q, k, v, False), h) == attention(head(q, h), head(k, group), head(v, group), False)


@theorem
def rope_undone(x: Tensor, angles: Tensor) -> Bool:
    """Rotating a vector back by the same angles gives it again."""
    (half,) = angles.dims(1)
    require(x.shape == [2 * half])
    return rope(rope(x, cos(angles), sin(angles)), cos(angles), -sin(angles)) == x


@theorem
def rope_quarter_turn(x: Tensor, half: Nat) -> Bool:
    """A quarter turn takes the vector (a, b) to (-b, a)."""
    require(x.shape == [2 * half])
    turned = rope(x, tensor([half], lambda _: 0.0), tensor([half], lambda _: 1.0))
    return turned == concat(-window(x, [half], [half]), window(x, [0], [half]), 0)


@theorem
def conv2d_padding(x: Tensor, w: Tensor, stride: Shape, top: Nat, left: Nat) -> Bool:
    """The padding is zeros on both sides."""
    require((x.rank == 4) & (w.rank == 4) & (stride.len == 2))
    require((stride >= 1) & (w.shape[1] == x.shape[1]) & (w.shape[2:] >= 1) & (w.shape[2:] <= x.shape[2:]))
    margin = [0, 0, top, left]
    return conv2d(x, w, stride, [top, left]) == conv2d(pad(x, margin, margin, [0, 0, 0, 0], 0), w, stride, [0, 0])


@theorem
def conv2d_impulse(x: Tensor, height: Nat, width: Nat, r: Nat, c: Nat) -> Bool:
    """A filter with a single 1 picks a window of an image with one channel."""
    n, channels, rows, columns = x.dims(4)
    require((channels == 1) & (r < height) & (height <= rows) & (c < width) & (width <= columns))
    impulse = tensor([1, 1, height, width], lambda i: where((i[2] == r) & (i[3] == c), 1.0, 0.0))
    return conv2d(x, impulse, [1, 1], [0, 0]) == window(x, [0, 0, r, c], [n, 1, rows - height + 1, columns - width + 1])


@theorem
def conv2d_channels(x: Tensor, w: Tensor) -> Bool:
    """Filters of one pixel are a matrix that mixes the channels."""
    (_, channels, rows, columns), (filters, taken) = x.dims(4), w.dims(2)
    require((taken == channels) & (rows >= 1) & (columns >= 1))
    pixels, swap = tensor([filters, channels, 1, 1], lambda i: w[i[:2]]), [0, 2, 1, 3]
    return conv2d(x, pixels, [1, 1], [0, 0]) == permute(matmul(w, permute(x, swap)), swap)


@theorem
def avg_pool2d_conv2d(x: Tensor, size: Shape, stride: Shape) -> Bool:
    """With one channel, the mean of a window is its product with a flat filter."""
    _, channels, rows, columns = x.dims(4)
    require((channels == 1) & (size.len == 2) & (stride.len == 2))
    require((size >= 1) & (size <= [rows, columns]) & (stride >= 1))
    flat = tensor([1, 1, size[0], size[1]], lambda _: 1 / (size[0] * size[1]))
    return avg_pool2d(x, size, stride) == conv2d(x, flat, stride, [0, 0])


@theorem
def max_pool2d_whole(x: Tensor, b: Nat, c: Nat) -> Bool:
    """A window as large as the image gives the image's maximum."""
    n, channels, rows, columns = x.dims(4)
    require((b < n) & (c < channels) & (rows >= 1) & (columns >= 1))
    return max_pool2d(x, [rows, columns], [1, 1])[b, c, 0, 0] == max_axis(max_axis(x, 3), 2)[b, c]
