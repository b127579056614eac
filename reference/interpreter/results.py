"""From a term to what the caller gets: a Python scalar, a tuple, a new array, or a list of these."""

import math
from typing import Any

import numpy as np

from opsem.reference.axes import axes_in, looked_up, new_axis, read, tabulated
from opsem.reference.dtypes import FLOAT64, INT64, VALUES, DType, follows_values, scalar_sort
from opsem.reference.interpreter import rules
from opsem.reference.interpreter.scope import Scope, planned
from opsem.reference.runtime.numbers import narrow
from opsem.reference.runtime.tensors import room_for_parts
from opsem.spec.simplify import at, call, length, replace, rewrite
from opsem.spec.sorts import INT, REAL, tensor_of
from opsem.spec.terms import FOLDS, Kind, Term, subterms, variable

SMALL_PART = 1024
"""Parts with fewer elements than this on average cost less as one tensor than with a turn of a Python loop each."""

_TOTAL, _OWNERS, _PLACES = variable("total", INT), variable("owners", tensor_of(INT)), variable("at", tensor_of(INT))


def result_dtype(scope: Scope, term: Term, name: str | None) -> DType:
    """With no name, the dtype in which it is computed."""
    if name:
        return scope.dtype if name == VALUES else np.dtype(name)
    sort = scalar_sort(term.sort)
    if sort is not REAL:
        return INT64 if sort is INT else np.dtype(bool)
    return scope.dtype if scope.on_integers and follows_values(term) is not False else FLOAT64


def result(scope: Scope, term: Term, dtype: DType) -> Any:
    if term.sort.is_scalar:
        return rules.rounded(scope, term, dtype).item() if term.sort is REAL else scope[term]
    if term.kind is Kind.LIST and term.sort.element is not REAL:
        items = [result(scope, item, dtype) for item in term.args]
        return items if term.sort.element.parts else tuple(items)
    if term.sort.is_seq and term.sort.element.parts:
        return _parts(scope, term, dtype)
    if term.sort.is_seq:
        vector = _as_vector(term)
        return result(scope, vector, dtype) if term.sort.element is REAL else tuple(scope[vector].tolist())
    array = rules.tensor(scope, term, dtype) if term.kind is Kind.TENSOR else narrow(scope[term], dtype)
    return array.copy()


@planned
def _as_vector(seq: Term) -> Term:
    axis = new_axis(length(seq), ())
    return tabulated([axis], at(seq, axis))


def _parts(scope: Scope, term: Term, dtype: DType) -> list[Any]:
    count = scope[length(term)]
    room_for_parts(count)
    if count <= 0:
        return []
    tables = _size_tables(term)
    if tables is not None:
        sizes = scope.each(tables)
        if term.sort.element.is_seq:  # a list of shapes
            return list(zip(*[size.tolist() for size in sizes], strict=True)) or [()] * count
        lengths = [np.maximum(size, 0).astype(float) for size in sizes]
        volumes = math.prod(lengths, start=np.ones(count))
        room_for_parts(count, int(volumes.sum()) * dtype.itemsize)
        is_small = all(each.mean() < SMALL_PART for each in (volumes, *lengths))  # an empty part may have a long axis
        if is_small and (joined := _joined(term)):
            return _cut(scope, *joined, sizes, dtype)
    position, part = _part(term)
    return [result(scope.inner({position: k}, position), part, dtype) for k in range(count)]


@planned
def _size_tables(term: Term) -> list[Term] | None:
    """For a list of tensors or of shapes, each axis's sizes in all parts."""
    which = new_axis(length(term), ())
    part = at(term, which)
    shape = part.args[0] if part.kind is Kind.TENSOR else part
    is_spelt_out = shape.kind is Kind.LIST and shape.sort.element is INT
    return [tabulated([which], size) for size in shape.args] if is_spelt_out else None


@planned
def _part(term: Term) -> tuple[Term, Term]:
    """A position, and the part there. Its counts, offsets and totals are read from tables that all parts share."""
    position = variable("position", INT)

    def is_tabled(fold: Term) -> bool:
        if fold.kind not in FOLDS or fold.level or position not in fold.free:
            return False
        return all(fold.sort is not REAL and position not in axis.payload.extent.free for axis in axes_in(fold))

    def with_tables(scalar: Term) -> Term:
        changes = {}
        for fold in filter(is_tabled, subterms([scalar], lambda each: not is_tabled(each))):
            which = new_axis(length(term), axes_in(fold))
            changes[fold] = replace(looked_up(replace(fold, {position: which})), {which: position})
        return rewrite(scalar, changes)

    part = at(term, position)
    if part.kind is not Kind.TENSOR or part.args[0].kind is not Kind.LIST:
        return position, with_tables(part)
    axes: list[Term] = []
    for size in part.args[0].args:
        axes.append(new_axis(with_tables(size), axes))
    return position, tabulated(axes, with_tables(call(part.args[1], *axes)))


@planned
def _joined(term: Term) -> tuple[Term, int | None] | None:
    """All parts as one tensor: joined along the one axis on which they differ, or else stacked along a new one."""
    which = new_axis(length(term), ())
    sizes = at(term, which).args[0].args
    varying = [k for k, size in enumerate(sizes) if axes_in(size)]
    if len(varying) > 1:
        return None
    axes = [] if varying else [which]
    for size in sizes:
        axes.append(new_axis(_TOTAL if axes_in(size) else size, axes))
    if not varying:
        return tabulated(axes, read(at(term, which), axes[1:])), None
    along, (position, part) = axes[varying[0]], _part(term)
    index = [read(_PLACES, [axis]) if axis is along else axis for axis in axes]
    return tabulated(axes, replace(read(part, index), {position: read(_OWNERS, [along])})), varying[0]


def _cut(scope: Scope, joined: Term, axis: int | None, sizes: list[Any], dtype: DType) -> list[Any]:
    if axis is None:
        stacked = rules.tensor(scope, joined, dtype)
        return [stacked[k, ...].copy() for k in range(len(stacked))]
    lengths = np.maximum(sizes[axis], 0).astype(INT64)
    ends, owners = lengths.cumsum(), np.arange(len(lengths)).repeat(lengths)
    places = np.arange(len(owners)) - (ends - lengths)[owners]
    array = rules.tensor(scope.inner({_TOTAL: len(owners), _OWNERS: owners, _PLACES: places}), joined, dtype)
    return [part.copy() for part in np.split(array, ends[:-1], axis)]
