"""Who does a matrix product: the plain loops if it is tiny, NumPy's BLAS if it is large, and else the tiled kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opsem.compiler.cpu.plans import Action, opened
from opsem.compiler.cpu.records import FIRST_SLOT
from opsem.compiler.facts import extent
from opsem.compiler.planning import Planner, factor_index, matrix_strides
from opsem.compiler.steps import Loop, Mode, NotCompiled, Product
from opsem.reference.dtypes import Array
from opsem.spec.simplify import op
from opsem.spec.terms import Kind, Term

FEW_IN_ALL, FEW_IN_ONE = 1 << 10, 1 << 6
"""With so few multiplications, it does not pay to prepare the factors."""
BLAS_SIDE = 512
"""With so many rows, columns and terms, the library's copies of the factors pay."""


def as_fold(step: Product) -> Loop:
    kept = (*step.batch, *step.rows, *step.columns)
    return Loop(
        Mode.FOLD, (*kept, *step.inner), op(Kind.MUL, step.left, step.right), step.target, kept, Kind.SUM, step.inner
    )


def _count(axes: Sequence[Term], known: Mapping[Any, Any]) -> int:
    return math.prod([max(known[extent(axis)], 0) for axis in axes])


def is_tiny(step: Product, known: Mapping[Any, Any]) -> bool:
    one: int = known[step.points]
    return one <= FEW_IN_ONE or one * _count(step.batch, known) <= FEW_IN_ALL


def is_large(step: Product, known: Mapping[Any, Any]) -> bool:
    return all(_count(side, known) >= BLAS_SIDE for side in (step.rows, step.columns, step.inner))


def _matrices(planner: Planner, factor: Term, batch: Sequence[Term], *sides: Sequence[Term]) -> Action:
    axes = [*batch, *sides[0], *sides[1]]
    extents = [planner.known[extent(axis)] for axis in axes]
    moving = {axis: k for k, axis in enumerate(axes) if extents[k] != 1}
    place = planner.place(factor.args[0], factor_index(factor), moving)
    if not place.view or not place.is_inside(extents):
        raise NotCompiled("a factor of a product is read outside its bounds")
    view, (start, strides) = place.view, place.flat(len(axes), 0)
    shape = [n if k >= len(batch) or strides[k] else 1 for k, n in enumerate(extents)]
    wanted = (*shape[: len(batch)], *[_count(side, planner.known) for side in sides])
    contiguous, corner = opened(view, shape, strides, start), tuple(slice(each.start, None) for each in place.index)

    def matrices(arrays: list[Array]) -> Any:
        array = arrays[(view.slot or 0) - FIRST_SLOT]
        return (contiguous(arrays) if array.flags.c_contiguous else as_strided(array[corner], shape, strides)).reshape(
            wanted
        )

    return matrices


def by_blas(step: Product, planner: Planner) -> Action:
    left = _matrices(planner, step.left, step.batch, step.rows, step.inner)
    right = _matrices(planner, step.right, step.batch, step.inner, step.columns)
    view = planner.views[step.target]
    shape = [*view.shape[: len(step.batch)], _count(step.rows, planner.known), _count(step.columns, planner.known)]
    target = opened(view, shape, matrix_strides(step, view))

    @np.errstate(all="ignore")
    def multiply(arrays: list[Array]) -> None:
        np.matmul(left(arrays), right(arrays), target(arrays))

    return multiply
