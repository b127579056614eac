"""Operators as a user would write them, in a file of their own."""

from opsem import ops
from opsem.spec import (
    Indices,
    Int,
    Real,
    Shape,
    Tensor,
    Tensors,
    axis_of,
    cast,
    count,
    erf,
    exp,
    for_all,
    implies,
    join,
    maximum,
    minimum,
    operator,
    recurse,
    require,
    sequence,
    setd,
    sqrt,
    sum_over,
    tensor,
    where,
)


def row_mean(x, i, of):
    return sum_over(x.shape[-1], lambda k: of(x[setd(i, x.rank - 1, k)])) / x.shape[-1]


@operator
def norm(x: Tensor, weight: Tensor, eps: Real) -> Tensor:
    require(x.rank >= 1)
    require((weight.shape == [x.shape[-1]]) & (eps > 0))

    def entry(i):
        mean = row_mean(x, i, lambda v: v)
        return (x[i] - mean) / sqrt(row_mean(x, i, lambda v: (v - mean) ** 2) + eps) * weight[i[-1]]

    return tensor(x.shape, entry)


@operator
def rms(x: Tensor, eps: Real) -> Tensor:
    require((x.rank >= 1) & (eps > 0))
    return tensor(x.shape, lambda i: x[i] / sqrt(row_mean(x, i, lambda v: v * v) + eps))


@operator
def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    (n, d), (m, _), _ = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape[1] == d) & (v.shape[0] == m) & (m >= 1) & (d >= 1))

    def score(i):
        return where(i[1] <= i[0], sum_over(d, lambda c: q[i[0], c] * k[i[1], c]) / sqrt(d), float("-inf"))

    return ops.matmul(ops.softmax(tensor([n, m], score), -1), v)


@operator
def gelu(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: 0.5 * x[i] * (1 + erf(x[i] / sqrt(2.0))))


@operator
def sigmoid(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: 1 / (1 + exp(-x[i])))


@operator
def relu(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: maximum(x[i], 0))


@operator
def running_sum(x: Tensor, axis: Int) -> Tensor:
    a = axis_of(x, axis)
    return tensor(x.shape, lambda i: sum_over(i[a] + 1, lambda k: x[setd(i, a, k)]))


@operator
def smoothed(x: Tensor, decay: Real) -> Tensor:
    (n,) = x.dims(1)
    require((0 <= decay) & (decay <= 1))
    return tensor([n], lambda i: recurse(i[0] + 1, 0.0, lambda k, state: decay * state + x[k]))


@operator
def quantised(x: Tensor, scale: Real) -> Tensor:
    require(scale > 0)
    return tensor(x.shape, lambda i: cast(maximum(minimum(x[i] / scale, 127), -128), "int8"))


@operator
def pieces(x: Tensor, lengths: Indices) -> Tensors:
    (n,), (parts,) = x.dims(1), lengths.dims(1)
    require(lengths >= 0)
    require(sum_over(parts, lambda p: lengths[p]) == n)
    return sequence(parts, lambda p: tensor([lengths[p]], lambda i: x[i[0] + sum_over(p, lambda k: lengths[k])]))


@operator
def interleaved(keys: Indices, parts: Tensors) -> Tensor:
    (n,), shards = keys.dims(1), parts.len

    def earlier(stop, shard):
        return count(stop, lambda k: keys[k] % shards == shard)

    require(shards >= 1)
    require(for_all(shards, lambda p: parts[p].shape == [earlier(n, p)]))
    return tensor([n], lambda i: parts[keys[i] % shards][earlier(i[0], keys[i] % shards)])


@operator
def segment_sums(x: Tensor, offsets: Indices) -> Tensor:
    (n,), (m,) = x.dims(1), offsets.dims(1)
    require(m >= 1)
    require((offsets[0] == 0) & (offsets[m - 1] == n))
    require(for_all(m - 1, lambda k: offsets[k] <= offsets[k + 1]))
    return tensor([m - 1], lambda i: sum_over(offsets[i[0] + 1] - offsets[i], lambda k: x[offsets[i] + k]))


@operator
def buckets(x: Tensor, boundaries: Tensor) -> Tensor:
    (m,) = boundaries.dims(1)
    require(for_all(m - 1, lambda k: boundaries[k] <= boundaries[k + 1]))
    return tensor(x.shape, lambda i: count(m, lambda k: boundaries[k] < x[i]))


@operator
def shuffled(x: Tensor, order: Indices) -> Tensor:
    (n,) = x.dims(1)
    require((order.shape == [n]) & (0 <= order) & (order < n))
    require(for_all(n, lambda a: for_all(n, lambda b: implies(order[a] == order[b], a == b))))
    return tensor([n], lambda i: x[order[i]])


@operator
def even_entries(x: Tensor, places: Indices) -> Tensor:
    (n,), (m,) = x.dims(1), places.dims(1)
    require(for_all(m, lambda k: (0 <= places[k]) & (places[k] < n) & (places[k] % 2 == 0)))
    return tensor([m], lambda i: x[places[i]])


@operator
def shard_of(keys: Indices, shards: Int) -> Tensor:
    require(shards >= 1)
    return tensor(keys.shape, lambda i: keys[i] % shards)


@operator
def blocks(x: Tensor, block: Shape) -> Tensor:
    m, n = x.dims(2)
    a, b = block.dims(2)
    require((block >= 1) & (m % a == 0) & (n % b == 0))
    return tensor(join([m // a, n // b], block), lambda i: x[i[0] * a + i[2], i[1] * b + i[3]])


@operator
def off_the_end(x: Tensor) -> Tensor:
    (n,) = x.dims(1)
    return tensor([n], lambda i: x[i[0] + 1])
