"""Kernels over flat buffers, which reach their elements through index maps."""

from collections.abc import Callable
from typing import Any

from opsem.spec.definitions import definition
from opsem.spec.parameters import Int, Nat, Real, Row, Shape, Tensor
from opsem.spec.primitives import for_all, max_over, require, sequence, sum_over, tensor, where
from opsem.spec.theory.broadcasting import bc_shape, broadcasting, stretches
from opsem.spec.theory.index_maps import bmap, imap
from opsem.spec.theory.shapes import flatten, numel, unflatten

type Map = Callable[[Int], Int]
type Binary = Callable[[Real, Real], Real]
type Slope = Callable[[Real, Real, Real], Real]


def applied(m: Any) -> Map:
    """An index map as a function of the position."""
    return lambda j: imap(*m, j)


def _require_inside(m: Map, n: Int, buffer: Row) -> None:
    require(for_all(n, lambda j: (0 <= m(j)) & (m(j) < buffer.len)), f"the map stays inside {buffer}")


@definition
def zeros(n: Nat) -> Row:
    """A buffer of n zeros."""
    return sequence(n, lambda _: 0.0)


@definition
def of_mat(x: Tensor) -> Row:
    """The elements of a tensor in row-major order."""
    return sequence(numel(x.shape), lambda j: x[unflatten(x.shape, j)])


@definition
def to_mat(data: Row, shape: Shape) -> Tensor:
    """A buffer read as a row-major tensor."""
    require(data.len == numel(shape), "one cell for each element")
    return tensor(shape, lambda i: data[flatten(shape, i)])


@definition
def gather_l(x: Row, m: Map, n: Nat) -> Row:
    """o[j] = x[m(j)]"""
    _require_inside(m, n, x)
    return sequence(n, lambda j: x[m(j)])


@definition
def gather2_l(f: Binary, x: Row, y: Row, mx: Map, my: Map, n: Nat) -> Row:
    """o[j] = f(x[mx(j)], y[my(j)])"""
    left, right = gather_l(x, mx, n), gather_l(y, my, n)
    return sequence(n, lambda j: f(left[j], right[j]))


@definition
def scatter_l(g: Row, x: Row, m: Map) -> Row:
    """g[m(j)] += x[j]"""
    _require_inside(m, x.len, g)
    return sequence(g.len, lambda p: g[p] + sum_over(x.len, lambda j: where(m(j) == p, x[j], 0)))


@definition
def place_l(g: Row, x: Row, m: Map) -> Row:
    """g[m(j)] = x[j]. Of several writes to one cell, the last stays."""
    _require_inside(m, x.len, g)

    def cell(p: Int) -> Real:
        last = max_over(x.len, lambda j: where(m(j) == p, j, -1))
        return where((x.len >= 1) & (last >= 0), x[last], g[p])

    return sequence(g.len, cell)


@definition
def grad2_l(f: Slope, g: Row, dz: Row, x: Row, y: Row, mg: Map, mx: Map, my: Map) -> Row:
    """g[mg(j)] += f(dz[j], x[mx(j)], y[my(j)])"""
    left, right = gather_l(x, mx, dz.len), gather_l(y, my, dz.len)
    return scatter_l(g, sequence(dz.len, lambda j: f(dz[j], left[j], right[j])), mg)


@definition
def map2(f: Binary, x: Tensor, y: Tensor) -> Tensor:
    """f of two tensors that are broadcast together."""
    return broadcasting(f, x, y)


@definition
def grad2(f: Slope, shape: Shape, dz: Tensor, x: Tensor, y: Tensor) -> Row:
    """f(dz, x, y) at each element of a broadcast, summed into a flat buffer of the given shape."""
    require(dz.shape == bc_shape(x.shape, y.shape), "dz has the shape of the broadcast")
    require(stretches(shape, dz.shape), "the shape broadcasts to dz")
    maps = [applied(bmap(source, dz.shape)) for source in (shape, x.shape, y.shape)]
    return grad2_l(f, zeros(numel(shape)), of_mat(dz), of_mat(x), of_mat(y), *maps)


@definition
def ewc_l(f: Binary, a: Row, c: Real) -> Row:
    """o[j] = f(a[j], c)"""
    return sequence(a.len, lambda j: f(a[j], c))


@definition
def ew_div(a: Row, c: Real) -> Row:
    """Each cell divided by a constant."""
    return ewc_l(lambda cell, divisor: cell / divisor, a, c)


@definition
def d_id(dz: Real, x: Real, y: Real) -> Real:
    """What dz gives to either side of x + y, and to x in x - y."""
    return dz


@definition
def d_neg(dz: Real, x: Real, y: Real) -> Real:
    """What dz gives to y in x - y."""
    return -dz


@definition
def d_mul_a(dz: Real, x: Real, y: Real) -> Real:
    """What dz gives to x in x · y."""
    return dz * y


@definition
def d_mul_b(dz: Real, x: Real, y: Real) -> Real:
    """What dz gives to y in x · y."""
    return dz * x


@definition
def d_div_a(dz: Real, x: Real, y: Real) -> Real:
    """What dz gives to x in x / y."""
    return dz / y


@definition
def d_div_b(dz: Real, x: Real, y: Real) -> Real:
    """What dz gives to y in x / y. Dividing twice does not overflow where y · y would."""
    return -dz * (x / y / y)
