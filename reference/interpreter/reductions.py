"""A sum, product, maximum or ∀, by one rule for each form that `patterns.classify` gives."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opsem.reference.axes import axes_in, in_order, new_axis, read, tabulated
from opsem.reference.dtypes import INT64
from opsem.reference.interpreter import searches
from opsem.reference.interpreter.scope import EXACT, Scope, dim, planned
from opsem.reference.patterns import Limit, Nest, Search, Selection, search
from opsem.reference.patterns import reductions as forms
from opsem.reference.runtime.numbers import LIMIT, clipped, is_finite
from opsem.reference.runtime.reductions import Monoid, matrix_product
from opsem.reference.runtime.tensors import look_up, on_grid, room
from opsem.spec.simplify import op
from opsem.spec.sorts import BOOL, INT, REAL, tensor_of
from opsem.spec.terms import Kind, Term, variable

PIECE = 1 << 18
"""How many points of a grid that is larger than the arguments are built at a time: 2 MiB of float64."""
MATRIX = 1 << 24
"""The same for a factor of a matrix product, and for segments laid end to end: each piece costs a whole result."""
FREE_PADDING = 2048
"""Padding segments by so many points costs less than laying them end to end."""

_UFUNCS: dict[Kind, np.ufunc] = {
    Kind.SUM: np.add,
    Kind.PRODUCT: np.multiply,
    Kind.MAX: np.maximum,
    Kind.ALL: np.logical_and,
}


def _monoid(scope: Scope, whole: Nest) -> Monoid:
    if whole.body.sort is BOOL:
        return Monoid(_UFUNCS[whole.kind], np.dtype(bool))
    dtype = scope.working_dtype(whole.body) if whole.body.sort is REAL else EXACT
    return Monoid(_UFUNCS[whole.kind], None if dtype is EXACT else dtype)


def reduced(scope: Scope, whole: Nest) -> Any:
    if scope.is_empty(whole.axes):
        return _monoid(scope, whole).neutral()
    form = forms.classify(whole)
    if scope.turn and not isinstance(form, Selection) and (members := searches.among_members(whole, scope.turn)):
        return reduced(members.scope(scope), members.rest)
    return _RULES[type(form)](scope, whole, form)


def _dense(scope: Scope, whole: Nest, form: forms.Dense) -> Any:
    if form.is_expansive and (total := _in_pieces(scope, whole, _grid(whole.body, form.mask), PIECE)) is not None:
        return total
    monoid = _monoid(scope, whole)
    return monoid.reduced(monoid.masked(scope[form.mask], scope[whole.body]), scope.extents(whole.axes))


_grid, _as_dense = planned(axes_in), planned(forms.dense)


def _in_pieces(scope: Scope, whole: Nest, grid: frozenset[Term], most: int) -> Any:
    """If the grid has more points than this, the nest is cut along its longest axis. Otherwise None."""
    count = -(-math.prod([scope[axis.payload.extent] for axis in grid]) // most)
    axes = [axis for axis in whole.axes if axis in grid and scope[axis.payload.extent] > 1] if count > 1 else []
    if not axes:
        return None
    axis = max(axes, key=lambda axis: scope[axis.payload.extent])
    extent, (start, size, piece) = scope[axis.payload.extent], _piece(whole, axis)
    step = max(1, extent // count)
    turns = (scope.inner({start: k, size: min(step, extent - k)}) for k in range(0, extent, step))
    return reduce(_monoid(scope, whole).merged, (reduced(turn, piece) for turn in turns))


@planned
def _piece(whole: Nest, axis: Term) -> tuple[Term, Term, Nest]:
    start, size = variable("start", INT), variable("size", INT)
    step = new_axis(size, whole.grid - {axis})
    return start, size, whole.changed({axis: op(Kind.ADD, start, step)}, [step])


def _matrix_product(scope: Scope, whole: Nest, form: forms.MatrixProduct) -> Any:
    for factor, mask in zip(form.factors, form.masks, strict=True):
        if (total := _in_pieces(scope, whole, _grid(factor, mask, *whole.axes), MATRIX)) is not None:
            return total
    monoid, (left, right) = _monoid(scope, whole), scope.each(form.masks)
    a, b = map(monoid.masked, (left, right), scope.each(form.factors), strict=True)
    # A product that is masked out counts as 0 even if its other factor is not finite.
    if monoid.dtype and (left is True or is_finite(b)) and (right is True or is_finite(a)):
        return matrix_product(a, b, scope.extents(whole.axes))
    return _dense(scope, whole, _as_dense(whole))


def _guarded(scope: Scope, whole: Nest, form: forms.Guarded) -> Any:
    return _monoid(scope, whole).masked(scope[form.condition], reduced(scope, form.rest))


def _branches(scope: Scope, whole: Nest, form: forms.Branches) -> Any:
    branches = [_monoid(scope, whole).held(reduced(scope, branch)) for branch in (form.then, form.otherwise)]
    return np.where(scope[form.condition], *branches)


def _staged(scope: Scope, whole: Nest, form: forms.Staged) -> Any:
    return _monoid(scope, whole).reduced(reduced(scope, form.rest), scope.extents(form.axes))


def _merged(scope: Scope, whole: Nest, form: forms.Merged) -> Any:
    return reduce(_monoid(scope, whole).merged, [reduced(scope, part) for part in form.parts])


def _between(scope: Scope, whole: Nest, form: forms.Between) -> Any:
    above, below, every = [reduced(scope, part) for part in form.parts]
    return np.maximum(above + below - every, 0)


def _running(scope: Scope, whole: Nest, form: forms.Running) -> Any:
    axis, elements = form.limit.axis, reduced(scope, form.rest)
    extent = scope[axis.payload.extent]
    table = _monoid(scope, whole).accumulated(elements, dim(axis), extent, form.limit.is_upper)
    return look_up(table, dim(axis), scope[form.limit.bound])


def _scatter(scope: Scope, whole: Nest, form: forms.Scatter) -> Any:
    keys = {dim(axis): (scope[key], scope[axis.payload.extent]) for axis, key in form.keys.items()}
    return _monoid(scope, whole).scattered(reduced(scope, form.rest), keys, scope.extents(form.axes))


def _keyed_maximum(scope: Scope, whole: Nest, form: forms.KeyedMaximum) -> Any:
    monoid, (largest, count, total) = _monoid(scope, whole), [reduced(scope, part) for part in form.parts]
    largest, other = monoid.held(largest), monoid.held(scope[form.other])
    return np.where(count == total, largest, np.where(count == 0, other, monoid.merged(largest, other)))


def _search(scope: Scope, whole: Nest, form: Search) -> Any:
    (groups, group), cut = searches.located(scope, form.grouping, form.wanted, form.cut), form.cut
    counts = groups.below(group, scope[cut.bound], cut.is_strict) if cut else groups.sizes[group]
    if form.is_count:
        return counts
    monoid, points = _monoid(scope, whole), scope.extents(form.rest.axes)
    elements, last = reduced(scope, form.rest.without(*form.rest.axes)), dim(form.rest.axes[-1])
    if cut:
        return look_up(groups.scanned(monoid, elements, points), last, groups.ends(group, counts))
    keys = {last: (on_grid(groups.codes, tuple(points)), groups.count + 1)}
    return look_up(monoid.scattered(elements, keys, points), last, group)


class _EndToEnd(NamedTuple):
    """A ragged nest, with the points of all its segments along one axis."""

    size: Term
    coordinates: list[Term]
    """The variables that give each point's segment, axis by axis, and then its place in that."""
    nest: Nest
    form: forms.Form


@planned
def _lengths(limit: Limit) -> Term:
    return tabulated(in_order(axes_in(limit.bound)), limit.bound)


@planned
def _end_to_end(whole: Nest, limit: Limit) -> _EndToEnd:
    owners, count = in_order(axes_in(limit.bound)), variable("count", INT)
    point = new_axis(count, whole.grid)
    coordinates = {axis: variable("coordinate", tensor_of(INT)) for axis in (*owners, limit.axis)}
    values = {axis: read(table, [point]) for axis, table in coordinates.items()}
    owned = [op(Kind.EQ, values[owner], owner) for owner in owners if owner not in whole.axes]
    flat = searches.with_tables(whole.without(limit.guard), *owners).changed(values, [point], owned)
    form: forms.Form | None = None
    if owned:  # each point goes back to its segment, before any other form can span all segments for all points
        found = search(flat)
        form = found if found and found.cut else forms.as_scatter(flat)
    return _EndToEnd(count, [*coordinates.values()], flat, form or forms.classify(flat))


def _ragged(scope: Scope, whole: Nest, form: forms.Ragged) -> Any:
    longest = scope[form.limit.axis.payload.extent]
    lengths = clipped(scope[_lengths(form.limit)], 0, min(longest, LIMIT - 1))
    total = int(lengths.sum(dtype=float))
    if lengths.size * longest <= 2 * total + FREE_PADDING:
        return _RULES[type(form.padded)](scope, whole, form.padded)
    room((total,), INT64)
    flat, ends = _end_to_end(whole, form.limit), lengths.cumsum()

    def pieces(step: int) -> Iterator[Any]:
        for start in range(0, total, step):
            points = np.arange(start, min(start + step, total))
            segments = ends.searchsorted(points, "right")
            places = points - (ends - lengths.ravel())[segments]
            given = zip(flat.coordinates, (*np.unravel_index(segments, lengths.shape), places), strict=True)
            yield _RULES[type(flat.form)](scope.inner({flat.size: len(points), **dict(given)}), flat.nest, flat.form)

    monoid = _monoid(scope, whole)
    return reduce(monoid.merged, pieces(max(MATRIX, lengths.size))) if total else monoid.neutral()


_RULES: dict[type, Callable[[Scope, Nest, Any], Any]] = {
    forms.Dense: _dense,
    forms.MatrixProduct: _matrix_product,
    forms.Guarded: _guarded,
    forms.Branches: _branches,
    forms.Staged: _staged,
    forms.Merged: _merged,
    forms.Between: _between,
    forms.Running: _running,
    forms.Scatter: _scatter,
    forms.KeyedMaximum: _keyed_maximum,
    forms.Ragged: _ragged,
    Search: _search,
    Selection: searches.selected,
}
