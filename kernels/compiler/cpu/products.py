"""Matrix products, by the BLAS that NumPy has."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opsem.kernels.compiler.cpu.plans import Action, opened
from opsem.kernels.compiler.cpu.records import FIRST_SLOT
from opsem.kernels.compiler.facts import extent
from opsem.kernels.compiler.nests import row_major_strides
from opsem.kernels.compiler.planning import factor_index
from opsem.kernels.compiler.steps import NotCompiled, Product
from opsem.reference.dtypes import Array
from opsem.spec.terms import Term

if TYPE_CHECKING:
    from opsem.kernels.compiler.cpu.planner import Planner

_FEW_IN_ALL, _FEW_IN_ONE = 1 << 15, 1 << 10
"""With so few multiplications, calling the library costs more than loops do."""


def _count(axes: Sequence[Term], known: Mapping[Any, Any]) -> int:
    return math.prod([max(known[extent(axis)], 0) for axis in axes])


def is_small(step: Product, known: Mapping[Any, Any]) -> bool:
    one = _count((*step.rows, *step.columns, *step.inner), known)
    return one <= _FEW_IN_ONE or one * _count(step.batch, known) <= _FEW_IN_ALL


def _matrices(planner: Planner, factor: Term, batch: Sequence[Term], *sides: Sequence[Term]) -> Action:
    axes = [*batch, *sides[0], *sides[1]]
    extents = [planner.known[extent(axis)] for axis in axes]
    place = planner.place(
        factor.args[0], factor_index(factor), {axis: k for k, axis in enumerate(axes) if extents[k] != 1}
    )
    if not place.view or not place.is_inside(extents):
        raise NotCompiled("a factor of a product is read outside its bounds")
    view, (start, strides) = place.view, place.flat(len(axes), 0)
    shape = [n if k >= len(batch) or strides[k] else 1 for k, n in enumerate(extents)]
    wanted = (*shape[: len(batch)], *[_count(side, planner.known) for side in sides])
    k, corner = (view.slot or 0) - FIRST_SLOT, tuple(slice(each.start, None) for each in place.index)
    is_whole = wanted == tuple(view.shape) == tuple(shape) and list(view.strides) == strides
    if is_whole and factor.args[0] in planner.lowered.variables:
        return lambda arrays: arrays[k]
    if list(view.strides) == row_major_strides(view.shape, view.dtype.itemsize):
        entries = opened(view, shape, strides, start)
        return entries if tuple(shape) == wanted else lambda arrays: entries(arrays).reshape(wanted)
    return lambda arrays: np.lib.stride_tricks.as_strided(arrays[k][corner], shape, strides, False, False).reshape(
        wanted
    )


def action(step: Product, planner: Planner) -> Action:
    left = _matrices(planner, step.left, step.batch, step.rows, step.inner)
    right = _matrices(planner, step.right, step.batch, step.inner, step.columns)
    view = planner.views[step.target]
    shape = [*view.shape[: len(step.batch)], _count(step.rows, planner.known), _count(step.columns, planner.known)]
    target = opened(view, shape, row_major_strides(shape, view.dtype.itemsize))

    @np.errstate(all="ignore")
    def multiply(arrays: list[Array]) -> None:
        np.matmul(left(arrays), right(arrays), target(arrays))

    return multiply
