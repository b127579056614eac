"""A large result, computed a block at a time.

Even blocks keep the float64 values on the way in cache. Runs keep to one part of a list, which is then read as a view.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from opsem.reference import patterns
from opsem.reference.codegen import searches
from opsem.reference.patterns import Nest, axes_in, in_order, new_axis, opened, tabulated
from opsem.reference.runtime import tensors
from opsem.spec.simplify import minus, op, replace, rewrite
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FOLDS, Kind, Term, subterms, variable

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner


@dataclass(frozen=True)
class Blocks:
    dim: int
    which: Term | None = None
    """For runs: the position in a list, which never falls as the axis rises."""


def blocks_for(result: Term, shape: tuple[int, ...], volume: int, parts: int, by_column: bool) -> Blocks | None:
    """`volume` is the size of the largest argument, and `parts` the length of the longest list among them.

    If an argument is stored `by_column`, thin blocks of the first axis would each touch all of its cache lines.
    """
    options = possible_blocks(result)
    if not options or not math.prod(shape):
        return None
    if options[0].which:
        return options[0] if volume >= parts * tensors.BLOCK // 16 else None
    wanted = max(volume, math.prod(shape)) // (8 * tensors.BLOCK) + 2  # an outer axis is worth larger blocks
    if by_column and math.prod(shape[1:]) > tensors.BLOCK // 16:
        options = [*options[1:], options[0]]
    return max(options, key=lambda blocks: min(shape[blocks.dim], wanted))


@lru_cache(maxsize=1 << 10)
def possible_blocks(result: Term) -> list[Blocks]:
    if result.kind is not Kind.TENSOR or result.args[0].kind is not Kind.LIST:
        return []
    axes, body = opened(result)
    moving = list(_moving_parts(body))
    for which in [part.args[1] for part in moving if part.kind is Kind.AT and part.sort.is_tensor]:
        rest = rewrite(body, {which: variable("which", INT)}) if not which.level and _is_rising(which) else None
        if rest and _is_separable(rest, in_order(axes_in(which))[0]):
            return [Blocks(axes.index(in_order(axes_in(which))[0]), which)]
    if any(part.kind is Kind.EQ and patterns.has_sum(part) for part in moving):
        return []  # a sum must keep its bits to equal the maximum of such sums
    if _is_thin_product(body):
        return []  # it is cut up along the rows of its matrix, whichever way they lie
    steps = sum(2 if part.kind is Kind.MATH else part.kind in _STEPS for part in moving if part.sort is REAL)
    return [Blocks(dim) for dim, axis in enumerate(axes) if steps > 1 and _is_separable(body, axis)]


_STEPS = (Kind.ADD, Kind.MUL, Kind.DIV, Kind.MAX, Kind.SUM)


def _is_thin_product(body: Term) -> bool:
    """Whether it is a matrix times a vector."""
    factors = patterns.contraction(patterns.nest(body)) if body.kind is Kind.SUM else None
    axes = sorted(map(axes_in, factors or ()), key=len)
    return bool(axes) and axes[0] < axes[1] and len(axes[1]) == 2


def _moving_parts(term: Term) -> Iterator[Term]:
    """The subterms that vary on the grid."""
    parts = subterms([term], lambda part: bool(part.level or axes_in(part)) or part.kind is Kind.LAMBDA)
    return (part for part in parts if part.level or axes_in(part))


def _is_separable(term: Term, axis: Term, folded: tuple[Term, ...] = ()) -> bool:
    """Whether the folds do no more work in all blocks of this axis than on the whole of it."""

    def is_outermost(part: Term) -> bool:
        return part.kind in FOLDS or part.kind is Kind.RECURSE or part.free.isdisjoint((axis, *folded))

    for part in subterms([term], lambda part: not is_outermost(part)):
        if is_outermost(part) and not part.free.isdisjoint((axis, *folded)):
            if part.kind is Kind.RECURSE or axis not in part.free:  # under another fold, each block would repeat it
                return False
            nest = patterns.nest(part)
            if patterns.is_expansive(nest) and not _is_batched(nest, axis):
                return False
            if not all(_is_separable(inner, axis, (*folded, *nest.axes)) for inner in (nest.body, *nest.guards)):
                return False
    return True


def _is_batched(nest: Nest, axis: Term) -> bool:
    """Whether this is a matrix product that is still one at a single point of the axis."""
    factors = patterns.contraction(nest)
    if not factors or axis in axes_in(*nest.guards):
        return False
    mine, other = sorted(map(axes_in, factors), key=lambda axes: axis not in axes)
    return axis in other or len(mine - other) > 2


def _is_rising(which: Term) -> bool:
    """An axis over a length, or the count of the ends that an axis has passed."""
    if which.kind is Kind.FLOORDIV:
        return which.args[0] in axes_in(which) and not axes_in(which.args[1])
    return len(axes_in(which)) == 1 and _passed_ends(which) is not None


def _passed_ends(which: Term) -> Term | None:
    found = patterns.search(patterns.nest(which)) if which.kind is Kind.SUM else None
    pair = found and searches.rising(found)
    return pair[0] if pair else None


def stored_in_blocks(planner: Planner, tensor: Term) -> str | None:
    """A tensor on the way to a large result, if its first axis allows."""
    if not planner.is_large or planner.on_integers or tensor.sort.element is not REAL or not tensor.payload:
        return None
    return in_blocks(planner, tensor, "F", Blocks(0)) if Blocks(0) in possible_blocks(tensor) else None


def in_blocks(planner: Planner, result: Term, dtype: str, blocks: Blocks) -> str:
    """The lines for a result that is not empty."""
    axes, body = opened(result)
    axis, shape = axes[blocks.dim], planner.let(f"({', '.join(map(planner.extent, axes))},)")
    start, count, value = (planner.symbol(planner.name(), INT) for _ in range(3))
    planner.write(f"room({shape}, {dtype})")
    whole = planner.variable(f"np.empty({shape}, {dtype})")
    pieces = f"even_blocks({shape}, {blocks.dim}, [{', '.join(planner.arrays())}])"
    if blocks.which:
        pieces, changes = _runs(planner, blocks.which, axis, value)
        body = rewrite(body, changes)
    planner.hoist([body], [axis, value])
    axes[blocks.dim] = new_axis(count, set(axes) - {axis})
    block = tabulated(axes, replace(body, {axis: op(Kind.ADD, start, axes[blocks.dim])}))
    with planner.block(f"for {start.payload}, {count.payload}, {value.payload} in {pieces}", object()):
        place = ":, " * blocks.dim + f"{start.payload} : {start.payload} + {count.payload}"
        planner.write(f"{whole}[{place}] = {planner.tensor(block, dtype)}")
    return whole


def _runs(planner: Planner, which: Term, axis: Term, value: Term) -> tuple[str, dict[Term, Term]]:
    """The runs, and what is known within one."""
    if lasts := _passed_ends(which):
        return f"counted_runs({planner.value(lasts)}, {planner.extent(axis)})", {which: value}
    size = which.args[1]
    changes = {which: value, op(Kind.MOD, axis, size): minus(axis, op(Kind.MUL, value, size))}
    return f"quotient_runs({planner.value(size)}, {planner.extent(axis)})", changes
