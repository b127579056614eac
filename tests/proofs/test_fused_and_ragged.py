"""Users' compositions, operators over segments and claims about them, each settled with no hint."""

import pytest

import opsem
from opsem import ops
from opsem.spec import (
    Bool,
    Definition,
    Indices,
    Int,
    Nat,
    Real,
    Tensor,
    axis_of,
    count,
    gradient,
    operator,
    require,
    sum_over,
    tensor,
    theorem,
)


@operator
def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor, eps: Real) -> Tensor:
    return ops.rms_norm(ops.add(x, residual), w, eps)


add_rms_norm_grad = add_rms_norm.gradient


@operator
def dense_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return ops.gelu(ops.add(ops.matmul(x, w), b))


dense_gelu_grad = dense_gelu.gradient


@operator
def residual_block(x: Tensor, w: Tensor, b: Tensor, eps: Real) -> Tensor:
    return ops.add(x, ops.silu(ops.layer_norm(x, w, b, eps)))


residual_block_grad = residual_block.gradient


@operator
def norm_from_parts(x: Tensor, eps: Real) -> Tensor:
    require(x.rank >= 1)
    require(eps > 0)
    n = x.shape[-1]
    c = ops.sub(x, ops.sum_axis_keep(x, -1) / n)
    return ops.div(c, ops.sqrt(ops.sum_axis_keep(ops.mul(c, c), -1) / n + eps))


norm_from_parts_grad = norm_from_parts.gradient


@operator
def conv_relu_pool(x: Tensor, w: Tensor) -> Tensor:
    return ops.max_pool2d(ops.relu(ops.conv2d(x, w, [1, 1], [1, 1])), [2, 2], [2, 2])


conv_relu_pool_grad = conv_relu_pool.gradient


@operator
def segment_sum(x: Tensor, lengths: Indices) -> Tensor:
    (n,), (m,) = x.dims(1), lengths.dims(1)
    require(lengths >= 0)
    require(sum_over(m, lambda s: lengths[s]) == n)
    return tensor([m], lambda i: sum_over(lengths[i[0]], lambda t: x[sum_over(i[0], lambda s: lengths[s]) + t]))


segment_sum_grad = segment_sum.gradient


@operator
def embedding_bag(w: Tensor, rows: Indices) -> Tensor:
    return ops.sum_axis(ops.gather_rows(w, rows), 0)


embedding_bag_grad = embedding_bag.gradient


@operator
def glu(x: Tensor) -> Tensor:
    p = ops.split_equal(x, 2, -1)
    return ops.mul(p[0], ops.sigmoid(p[1]))


glu_grad = glu.gradient


@operator
def rank_in_shard(ids: Indices, table: Tensor) -> Tensor:
    (n,) = ids.dims(1)
    require(table.shape == [n])
    return tensor([n], lambda i: table[count(i[0], lambda j: ids[j] == ids[i[0]])])


@theorem
def softmax_of_shifted(x: Tensor, c: Real, axis: Int) -> Bool:
    a = axis_of(x, axis)
    require(x.shape[a] >= 1)
    return ops.softmax(x + c, axis) == ops.softmax(x, axis)


@theorem
def log_softmax_of_shifted(x: Tensor, c: Real) -> Bool:
    require(x.rank >= 1)
    require(x.shape[-1] >= 1)
    return ops.log_softmax(x + c, -1) == ops.log_softmax(x, -1)


@theorem
def layer_norm_of_shifted(x: Tensor, w: Tensor, b: Tensor, c: Real, eps: Real) -> Bool:
    require(x.rank >= 1)
    require((w.shape == [x.shape[-1]]) & (b.shape == w.shape) & (eps > 0))
    return ops.layer_norm(x + c, w, b, eps) == ops.layer_norm(x, w, b, eps)


@theorem
def cumsum_is_linear(x: Tensor, y: Tensor, axis: Int) -> Bool:
    axis_of(x, axis)
    require(x.shape == y.shape)
    return ops.cumsum(ops.add(x, y), axis) == ops.add(ops.cumsum(x, axis), ops.cumsum(y, axis))


@theorem
def cumsum_differences(x: Tensor, k: Int) -> Bool:
    (n,) = x.dims(1)
    require((1 <= k) & (k < n))
    c = ops.cumsum(x, 0)
    return c[k] - c[k - 1] == x[k]


@theorem
def relu_twice(x: Tensor) -> Bool:
    return ops.relu(ops.relu(x)) == ops.relu(x)


@theorem
def sigmoid_symmetry(x: Tensor) -> Bool:
    return ops.sigmoid(-x) == 1 - ops.sigmoid(x)


@theorem
def softmax_is_a_share(x: Tensor) -> Bool:
    require(x.rank >= 1)
    require(x.shape[-1] >= 1)
    return (ops.softmax(x, -1) > 0) & (ops.softmax(x, -1) <= 1)


@theorem
def scatter_add_keeps_the_sum(x: Tensor, i: Indices, u: Tensor) -> Bool:
    (n,), (m,) = x.dims(1), i.dims(1)
    require((u.shape == [m]) & (0 <= i) & (i < n))
    return ops.sum_axis(ops.scatter_add(x, i, u, 0), 0)[()] == ops.sum_axis(x, 0)[()] + ops.sum_axis(u, 0)[()]


@theorem
def partition_keeps_the_sum(k: Indices, v: Tensor, p: Int) -> Bool:
    (n,) = k.dims(1)
    require((v.shape == [n]) & (p >= 1))
    parts = ops.partition(k, v, p)
    return sum_over(p, lambda s: ops.sum_axis(parts[s], 0)[()]) == ops.sum_axis(v, 0)[()]


@theorem
def shard_size(k: Indices, v: Tensor, p: Int, s: Nat) -> Bool:
    (n,) = k.dims(1)
    require((v.shape == [n]) & (s < p))
    parts = ops.partition(k, v, p)
    return parts[s].shape[0] == count(n, lambda j: k[j] % p == s)


@theorem
def concat_halves(x: Tensor, axis: Int) -> Bool:
    a = axis_of(x, axis)
    require(x.shape[a] % 2 == 0)
    p = ops.split_equal(x, 2, axis)
    return ops.concat(p[0], p[1], axis) == x


@theorem
def concat_two_lengths(x: Tensor, lengths: Indices) -> Bool:
    require(x.rank >= 1)
    require((lengths.shape == [2]) & (lengths >= 0))
    require(lengths[0] + lengths[1] == x.shape[0])
    p = ops.split(x, lengths, 0)
    return ops.concat(p[0], p[1], 0) == x


@theorem
def argmax_undoes_one_hot(i: Indices, d: Int) -> Bool:
    require((d >= 1) & (0 <= i) & (i < d))
    return ops.argmax(ops.one_hot(i, d), -1) == i


@theorem
def attention_to_a_constant(q: Tensor, k: Tensor, c: Real) -> Bool:
    (n, d), (s, e) = q.dims(2), k.dims(2)
    require((d == e) & (s >= 1))
    return ops.attention(q, k, tensor([s, 1], lambda i: c), False) == tensor([n, 1], lambda i: c)


@theorem
def conv2d_scales(x: Tensor, w: Tensor, c: Real) -> Bool:
    require((x.rank == 4) & (w.rank == 4))
    require((x.shape[1] == w.shape[1]) & (w.shape >= 1) & (w.shape[2] <= x.shape[2]) & (w.shape[3] <= x.shape[3]))
    return ops.conv2d(x * c, w, [1, 1], [0, 0]) == ops.conv2d(x, w, [1, 1], [0, 0]) * c


@theorem
def false_rms_norm_ignores_scale(x: Tensor, w: Tensor, eps: Real) -> Bool:
    (n,) = x.dims(1)
    require((w.shape == [n]) & (eps > 0))
    return ops.rms_norm(x * 2, w, eps) == ops.rms_norm(x, w, eps)


@theorem
def false_shards_in_a_row(k: Indices, v: Tensor) -> Bool:
    (n,) = k.dims(1)
    require(v.shape == [n])
    p = ops.partition(k, v, 2)
    return ops.concat(p[0], p[1], 0) == v


@theorem
def false_gelu_is_silu(x: Tensor) -> Bool:
    return ops.gelu(x) == ops.silu(x)


@gradient(ops.cumsum)
def false_forward_sum(dy: Tensor, x: Tensor, axis: Int) -> Tensor:
    return ops.cumsum(dy, axis)


CLAIMS = {name: value for name, value in dict(globals()).items() if isinstance(value, Definition)}


@pytest.mark.parametrize("name", CLAIMS)
def test_is_settled(name):
    wanted = "refuted" if name.startswith("false_") else "proved"
    assert opsem.prove(CLAIMS[name], raise_exception=False).status == wanted
