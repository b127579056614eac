"""Layouts: composing, coalescing and inverting them."""

from kernel_claims.formulas import ceil_div, layout
from opsem import ops
from opsem.spec import (
    Bool,
    Indices,
    Int,
    Nat,
    Tensor,
    implies,
    minimum,
    require,
    tensor,
    theorem,
)


@theorem
def coalescing(j: Nat, a: Nat, b: Nat, stride: Int) -> Bool:
    require((a >= 1) & (j < a * b))
    return j % a * stride + j // a % b * (a * stride) == j * stride


@theorem
def coalescing_three_modes(j: Nat, a: Nat, b: Nat, c: Nat, stride: Int) -> Bool:
    require((a >= 1) & (b >= 1) & (c >= 1))
    return j % a * stride + j // a % b * a * stride + j // (a * b) % c * a * b * stride == j % (a * b * c) * stride


@theorem
def composing_with_a_stride(j: Nat, a: Nat, step: Nat, s: Int, t: Int) -> Bool:
    require((a >= 1) & (step >= 1))
    return (j * step) % (a * step) * s + (j * step) // (a * step) * t == j % a * (step * s) + j // a * t


@theorem
def composing_where_it_divides(j: Nat, size: Nat, step: Nat, s: Int, t: Int) -> Bool:
    require((size >= 1) & (step >= 1))
    require(size % step == 0)
    a = size // step
    return (j * step) % size * s + (j * step) // size * t == j % a * (step * s) + j // a * t


@theorem
def composing_past_a_mode(j: Nat, a: Nat, m: Nat, s: Int, t: Int) -> Bool:
    require((a >= 1) & (m >= 1))
    return (j * a * m) % a * s + (j * a * m) // a * t == j * m * t


@theorem
def transposed_layout_is_inverted(j: Nat, a: Nat, b: Nat) -> Bool:
    require((a >= 1) & (b >= 1) & (j < a * b))
    k = j % a * b + j // a
    return (k < a * b) & (k % b * a + k // b == j)


@theorem
def tiled_layout_is_injective(r: Nat, c: Nat, s: Nat, d: Nat, th: Nat, tw: Nat, across: Nat) -> Bool:
    require((th >= 1) & (tw >= 1) & (c < across * tw) & (d < across * tw))

    def place(row, column):
        return ((row // th * across + column // tw) * th + row % th) * tw + column % tw

    return implies(place(r, c) == place(s, d), (r == s) & (c == d))


@theorem
def grouped_program_is_in_range(pid: Nat, rows: Nat, columns: Nat, group: Nat) -> Bool:
    require((group >= 1) & (pid < rows * columns))
    first = pid // (group * columns) * group
    size = minimum(rows - first, group)
    return (first + pid % (group * columns) % size < rows) & (pid % (group * columns) // size < columns)


@theorem
def paged_cache(pool: Tensor, table: Indices, t: Nat, e: Nat) -> Bool:
    (pages, size, d), (n,) = pool.dims(3), table.dims(1)
    require((size >= 1) & (t < n * size) & (e < d) & (0 <= table) & (table < pages))
    flat = ops.reshape(pool, [pages * size * d])
    return flat[(table[t // size] * size + t % size) * d + e] == pool[table[t // size], t % size, e]


@theorem
def coalesce_in_the_middle(j: Nat, a: Nat, b: Nat, c: Nat, e: Nat, d0: Int, d1: Int, d3: Int) -> Bool:
    require((a >= 1) & (b >= 1) & (c >= 1) & (e >= 1))
    return layout([a, b, c, e], [d0, d1, b * d1, d3], j) == layout([a, b * c, e], [d0, d1, d3], j)


@theorem
def coalesce_by_hypothesis(j: Int, a: Int, b: Int, d0: Int, d1: Int) -> Bool:
    require((a > 0) & (b > 0) & (0 <= j) & (j < a * b) & (d1 == a * d0))
    return layout([a, b], [d0, d1], j) == layout([a * b], [d0], j)


@theorem
def compose_layouts(j: Nat, a: Nat, b: Nat, d0: Int, d1: Int, s: Nat, r: Nat) -> Bool:
    require((a >= 1) & (b >= 1) & (r >= 1) & (s >= 1))
    require(a % r == 0)
    require(s % (a // r) == 0)
    require((j < s) & (s * r <= a * b))
    return layout([a, b], [d0, d1], j * r) == layout([a // r, s // (a // r)], [r * d0, d1], j)


@theorem
def compose_two_modes(i: Nat, j: Nat, a: Nat, b: Nat, c: Nat, d0: Int, d1: Int) -> Bool:
    require((a >= 1) & (b >= 1) & (c >= 1) & (i < a) & (j < b * c))
    return layout([a * b, c], [d0, d1], i + j * a) == i * d0 + layout([b, c], [a * d0, d1], j)


@theorem
def complement_fills(j: Nat, s: Nat, d: Nat, m: Nat) -> Bool:
    require((s >= 1) & (d >= 1) & (m >= 1) & (j < s * d * m))
    return layout([s], [d], j // d % s) + layout([d, m], [1, s * d], j % d + j // (s * d) * d) == j


@theorem
def strided_view_of_view(x: Tensor, a: Nat, b: Nat, s: Nat, t: Nat, n: Nat, m: Nat) -> Bool:
    (size,) = x.dims(1)
    require((s >= 1) & (t >= 1) & (n >= 1) & (m >= 1) & (a + (n - 1) * s < size) & (b + (m - 1) * t < n))
    y = tensor([n], lambda i: x[a + i[0] * s])
    return tensor([m], lambda i: y[b + i[0] * t]) == tensor([m], lambda i: x[a + b * s + i[0] * (s * t)])


@theorem
def skewed_banks_differ(r: Nat, c: Nat, d: Nat, n: Nat) -> Bool:
    require((c < n) & (d < n) & (c != d))
    return (r + c) % n != (r + d) % n


@theorem
def row_major_is_injective(i: Nat, j: Nat, k: Nat, a: Nat, b: Nat, c: Nat, m: Nat, n: Nat) -> Bool:
    require((j < m) & (b < m) & (k < n) & (c < n) & ((i * m + j) * n + k == (a * m + b) * n + c))
    return (i == a) & (j == b) & (k == c)


@theorem
def ceil_of_ceil(n: Nat, a: Nat, b: Nat) -> Bool:
    require((a >= 1) & (b >= 1))
    return ceil_div(ceil_div(n, a), b) == ceil_div(n, a * b)


@theorem
def logical_divide(i: Nat, j: Nat, t: Nat, a: Nat, b: Nat, d0: Int, d1: Int) -> Bool:
    require((t >= 1) & (a >= 1) & (b >= 1) & (i < t) & (j < a * b))
    k = i + j * t
    return k % (t * a) * d0 + k // (t * a) * d1 == i * d0 + j % a * (t * d0) + j // a * d1


@theorem
def coalesce_as_tensors(x: Tensor, a: Nat, b: Nat, s: Nat) -> Bool:
    (n,) = x.dims(1)
    require((s >= 1) & (a * b * s <= n))
    return ops.reshape(tensor([a, b], lambda i: x[i[0] * b * s + i[1] * s]), [a * b]) == tensor(
        [a * b], lambda i: x[i[0] * s]
    )


@theorem
def contiguous_rank_three(j: Nat, a: Nat, b: Nat, c: Nat, s0: Int, s1: Int, s2: Int) -> Bool:
    require((j < a * b * c) & (s1 == c * s2) & (s0 == b * s1))
    return j // (b * c) * s0 + j // c % b * s1 + j % c * s2 == j * s2
