"""Each flat kernel computes the operator that it stands for."""

from collections.abc import Callable

from opsem.proofs.theorems.counting import numel_remove
from opsem.proofs.theorems.index_maps import (
    bmap_inside,
    bmap_position,
    drop_map_inside,
    drop_map_position,
    flatten_around,
    require_window,
    window_at,
    window_injective,
    window_inside,
    window_position,
)
from opsem.proofs.theorems.positions import is_in, unflatten_flatten
from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Real,
    Row,
    Shape,
    Tensor,
    bc_shape,
    broadcastable,
    flatten,
    for_all,
    have,
    implies,
    numel,
    remove,
    require,
    setd,
    stretches,
    sum_over,
    tensor,
    theorem,
    unflatten,
    use,
    where,
)
from opsem.spec.operators.broadcast import sum_to
from opsem.spec.operators.reductions import sum_axis, sum_axis_keep
from opsem.spec.operators.windows import place, window
from opsem.spec.theory.broadcasting import bc_index
from opsem.spec.theory.flat_kernels import (
    Binary,
    Map,
    Slope,
    applied,
    d_div_a,
    d_div_b,
    d_id,
    d_mul_a,
    d_mul_b,
    d_neg,
    gather2_l,
    gather_l,
    grad2,
    map2,
    of_mat,
    place_l,
    scatter_l,
    to_mat,
    zeros,
)
from opsem.spec.theory.index_maps import bmap, drop_map, imap
from opsem.spec.theory.layers import dotn


@theorem
def to_mat_of_mat(x: Tensor) -> Bool:
    """A tensor is its flat data and its shape."""
    return to_mat(of_mat(x), x.shape) == x


@theorem
def gather_position(x: Tensor, i: Index) -> Bool:
    """The flat data holds each element at its position."""
    require(is_in(i, x.shape))
    return of_mat(x)[flatten(x.shape, i)] == x[i]


@theorem
def gather_bmap(x: Tensor, o: Shape, j: Nat) -> Bool:
    """Reading through bmap is broadcasting."""
    require(stretches(x.shape, o) & (j < numel(o)))
    i = bc_index(x.shape, unflatten(o, j))
    have(is_in(i, x.shape))
    use(bmap_position(x.shape, o, j), bmap_inside(x.shape, o, j), gather_position(x, i))
    return of_mat(x)[imap(*bmap(x.shape, o), j)] == x[i]


@theorem
def gather2_l_is_map2(f: Binary, x: Tensor, y: Tensor) -> Bool:
    """gather2_l over bmap is map2."""
    require(broadcastable(x.shape, y.shape))
    o = bc_shape(x.shape, y.shape)
    have(stretches(x.shape, o) & stretches(y.shape, o))
    for operand in (x, y):
        _use_each(o, lambda j, z=operand: bmap_inside(z.shape, o, j) & gather_bmap(z, o, j))
    maps = applied(bmap(x.shape, o)), applied(bmap(y.shape, o))
    return gather2_l(f, of_mat(x), of_mat(y), *maps, numel(o)) == of_mat(map2(f, x, y))


def _use_each(shape: Shape, instance: Callable[..., Bool]) -> None:
    use(for_all(numel(shape), instance))


@theorem
def scatter_l_sums_fibres(x: Tensor, shape: Shape, m: Map, g: Callable[[Index], Index], p: Nat) -> Bool:
    """If a map on positions stands for a map g on indices, scatter_l adds the elements that g sends to one place."""
    require(p < numel(shape))
    require(for_all(x.shape, lambda i: is_in(g(i), shape) & (m(flatten(x.shape, i)) == flatten(shape, g(i)))))
    cells = sum_over(numel(x.shape), lambda j: where(m(j) == p, x[unflatten(x.shape, j)], 0))
    by_index = sum_over(x.shape, lambda i: where(m(flatten(x.shape, i)) == p, x[i], 0))
    have(cells == by_index)
    have(for_all(x.shape, lambda i: (m(flatten(x.shape, i)) == p) == (g(i) == unflatten(shape, p))))
    fibre = sum_over(x.shape, lambda i: where(g(i) == unflatten(shape, p), x[i], 0))
    have(by_index == fibre)
    return cells == fibre


@theorem
def bmap_at_index(a: Shape, o: Shape, i: Index) -> Bool:
    """bmap, at the position of an index."""
    require(stretches(a, o) & is_in(i, o))
    have(unflatten(o, flatten(o, i)) == i)
    use(bmap_position(a, o, flatten(o, i)))
    return is_in(bc_index(a, i), a) & (imap(*bmap(a, o), flatten(o, i)) == flatten(a, bc_index(a, i)))


@theorem
def sum_to_fibre(x: Tensor, shape: Shape, q: Index) -> Bool:
    """sum_to adds the elements at which a broadcast would read q."""
    require(stretches(shape, x.shape) & is_in(q, shape))
    return sum_to(x, shape)[q] == sum_over(x.shape, lambda i: where(bc_index(shape, i) == q, x[i], 0))


@theorem
def scatter_l_is_sum_to(x: Tensor, shape: Shape) -> Bool:
    """scatter_l over bmap is sum_to."""
    require(stretches(shape, x.shape))
    m = applied(bmap(shape, x.shape))
    _use_each(x.shape, lambda j: bmap_inside(shape, x.shape, j))
    use(for_all(x.shape, lambda i: bmap_at_index(shape, x.shape, i)))
    _use_each(shape, lambda p: scatter_l_sums_fibres(x, shape, m, lambda i: bc_index(shape, i), p))
    _use_each(shape, lambda p: sum_to_fibre(x, shape, unflatten(shape, p)))
    return scatter_l(zeros(numel(shape)), of_mat(x), m) == of_mat(sum_to(x, shape))


def _slopes(f: Slope, dz: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return tensor(dz.shape, lambda i: f(dz[i], x[bc_index(x.shape, i)], y[bc_index(y.shape, i)]))


@theorem
def grad2_scatters(f: Slope, shape: Shape, dz: Tensor, x: Tensor, y: Tensor) -> Bool:
    """grad2 scatters f, at each element of the broadcast, over bmap. By the law above, that is sum_to."""
    require(broadcastable(x.shape, y.shape) & (dz.shape == bc_shape(x.shape, y.shape)) & stretches(shape, dz.shape))
    o = dz.shape
    have(stretches(x.shape, o) & stretches(y.shape, o))
    for source in (shape, x.shape, y.shape):
        _use_each(o, lambda j, a=source: bmap_inside(a, o, j))
    for operand in (x, y):
        _use_each(o, lambda j, z=operand: gather_bmap(z, o, j))
    scattered = scatter_l(zeros(numel(shape)), of_mat(_slopes(f, dz, x, y)), applied(bmap(shape, o)))
    return grad2(f, shape, dz, x, y) == scattered


@theorem
def drop_map_at_index(s: Shape, k: Nat, i: Index) -> Bool:
    """drop_map, at the position of an index."""
    require((k < s.len) & is_in(i, s))
    have(unflatten(s, flatten(s, i)) == i)
    use(drop_map_position(s, k, flatten(s, i)))
    return is_in(remove(i, k), remove(s, k)) & (drop_map(s, k, flatten(s, i)) == flatten(remove(s, k), remove(i, k)))


@theorem
def sum_axis_fibre(x: Tensor, k: Nat, q: Index) -> Bool:
    """sum_axis adds the elements whose index is q once axis k is taken out."""
    require((k < x.rank) & is_in(q, remove(x.shape, k)))
    return sum_axis(x, k)[q] == sum_over(x.shape, lambda i: where(remove(i, k) == q, x[i], 0))


@theorem
def scatter_l_is_sum_axis(x: Tensor, k: Nat) -> Bool:
    """scatter_l over drop_map is sum_axis."""
    require(k < x.rank)
    shape = remove(x.shape, k)

    def m(j: Int) -> Int:
        return drop_map(x.shape, k, j)

    _use_each(x.shape, lambda j: drop_map_inside(x.shape, k, j))
    use(for_all(x.shape, lambda i: drop_map_at_index(x.shape, k, i)))
    _use_each(shape, lambda p: scatter_l_sums_fibres(x, shape, m, lambda i: remove(i, k), p))
    _use_each(shape, lambda p: sum_axis_fibre(x, k, unflatten(shape, p)))
    return scatter_l(zeros(numel(shape)), of_mat(x), m) == of_mat(sum_axis(x, k))


@theorem
def gather_l_is_window(x: Tensor, start: Shape, size: Shape) -> Bool:
    """gather_l over a window's map is window."""
    require_window(size, x.shape, start)
    _use_each(size, lambda j: window_inside(size, x.shape, start, j) & window_position(size, x.shape, start, j))
    _use_each(size, lambda j: gather_position(x, start + unflatten(size, j)))
    gathered = gather_l(of_mat(x), lambda j: window_at(size, x.shape, start, j), numel(size))
    return gathered == of_mat(window(x, start, size))


@theorem
def window_hits(size: Shape, shape: Shape, start: Shape, j: Nat, p: Nat) -> Bool:
    """The one position of a window that reaches a given cell."""
    require_window(size, shape, start)
    require((j < numel(size)) & (p < numel(shape)))
    use(window_position(size, shape, start, j))
    i, q = unflatten(size, j), unflatten(shape, p)
    have(is_in(start, shape) & is_in(start + i, shape))
    return (window_at(size, shape, start, j) == p) == (q == start + i)


@theorem
def place_l_cell(x: Tensor, update: Tensor, start: Shape, p: Nat) -> Bool:
    """One cell of place_l over a window's map."""
    size, shape = update.shape, x.shape
    require_window(size, shape, start)
    require(p < numel(shape))
    q = unflatten(shape, p)
    is_hit = (start <= q) & (q < start + size)
    _use_each(size, lambda j: window_inside(size, shape, start, j))
    _use_each(size, lambda j: window_hits(size, shape, start, j, p))
    j = flatten(size, q - start)
    have(implies(is_hit, (0 <= j) & (j < numel(size)) & (unflatten(size, j) == q - start)))
    have(implies(is_hit, window_at(size, shape, start, j) == p))
    _use_each(size, lambda k: implies(is_hit, window_injective(size, shape, start, j, k)))
    have(for_all(numel(size), lambda k: implies(window_at(size, shape, start, k) == p, is_hit & (k == j))))
    placed = place_l(of_mat(x), of_mat(update), lambda k: window_at(size, shape, start, k))
    return placed[p] == place(x, update, start)[q]


@theorem
def place_l_is_place(x: Tensor, update: Tensor, start: Shape) -> Bool:
    """place_l over a window's map is place."""
    require_window(update.shape, x.shape, start)
    _use_each(update.shape, lambda j: window_inside(update.shape, x.shape, start, j))
    _use_each(x.shape, lambda p: place_l_cell(x, update, start, p))
    placed = place_l(of_mat(x), of_mat(update), lambda j: window_at(update.shape, x.shape, start, j))
    return placed == of_mat(place(x, update, start))


@theorem
def scatter_l_adjoint(x: Row, y: Row, m: Map) -> Bool:
    """scatter_l is the adjoint of gather_l, for any map."""
    require(for_all(y.len, lambda j: (0 <= m(j)) & (m(j) < x.len)))
    return dotn(gather_l(x, m, y.len), y) == dotn(x, scatter_l(zeros(x.len), y, m))


@theorem
def unit_axis_position(s: Shape, k: Nat, j: Nat) -> Bool:
    """An axis of size 1 changes no position."""
    require((k < s.len) & (s[k] == 1) & (j < numel(s)))
    i = unflatten(s, j)
    have(is_in(i, s) & (flatten(s, i) == j))
    have((i[k] == 0) & is_in(remove(i, k), remove(s, k)))
    use(flatten_around(s, i, k))
    have(flatten(remove(s, k), remove(i, k)) == j)
    use(unflatten_flatten(remove(s, k), remove(i, k)))
    return (i[k] == 0) & (unflatten(remove(s, k), j) == remove(i, k))


@theorem
def sum_axis_keep_same_data(x: Tensor, k: Nat) -> Bool:
    """Keeping the summed axis changes the shape and not the flat data."""
    require(k < x.rank)
    kept = setd(x.shape, k, 1)
    use(numel_remove(kept, k))
    have(numel(kept) == numel(remove(x.shape, k)))
    _use_each(kept, lambda j: unit_axis_position(kept, k, j))
    have(for_all(numel(kept), lambda j: unflatten(remove(x.shape, k), j) == remove(unflatten(kept, j), k)))
    return of_mat(sum_axis_keep(x, k)) == of_mat(sum_axis(x, k))


def _is_slope(f: Binary, by_x: Slope, by_y: Slope, dz: Real, x: Real, y: Real, h: Real, rest: Real | int = 0) -> Bool:
    """The change in dz·f is h times the slope, plus a rest of the order of h²."""
    along_x = dz * (f(x + h, y) - f(x, y)) == h * by_x(dz, x, y)
    return along_x & (dz * (f(x, y + h) - f(x, y)) == h * by_y(dz, x, y) + h * h * rest)


@theorem
def d_add_sub_mul_are_slopes(dz: Real, x: Real, y: Real, h: Real) -> Bool:
    """d_id, d_neg, d_mul_a and d_mul_b are dz times the partial derivatives of +, - and ·."""
    of_add = _is_slope(lambda a, b: a + b, d_id, d_id, dz, x, y, h)
    of_sub = _is_slope(lambda a, b: a - b, d_id, d_neg, dz, x, y, h)
    return of_add & of_sub & _is_slope(lambda a, b: a * b, d_mul_a, d_mul_b, dz, x, y, h)


@theorem
def d_div_are_slopes(dz: Real, x: Real, y: Real, h: Real) -> Bool:
    """d_div_a and d_div_b are dz times the partial derivatives of /."""
    require((y != 0) & (y + h != 0))
    return _is_slope(lambda a, b: a / b, d_div_a, d_div_b, dz, x, y, h, dz * x / y / y / (y + h))
