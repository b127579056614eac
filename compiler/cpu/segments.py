"""The CPU as a target. A small segment runs as the host wrote it, and a large one by a plan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsem.compiler.bodies import Body
from opsem.compiler.cpu import kernels, runtime
from opsem.compiler.cpu.plans import Tasks
from opsem.compiler.cpu.runtime import counted
from opsem.compiler.host import KERNEL_LOOPS, Target
from opsem.compiler.loops import For, Variant
from opsem.compiler.nests import Arrays, Outline
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import INT64, Array

SMALL = 1 << 15
"""Fewer points than this take less time than a plan does to make."""
_HINTS = "interleave.count=1 unroll.disable"
_NOTHING = np.empty(0, INT64)


def _trusted(body: Body) -> list[int]:
    """The operands whose offsets depend on no data, so that the runtime can tell whether they stay in their arrays."""
    return [k for k, operand in enumerate(body.operands) if operand.type and not operand.shift]


def _small_kernel(outline: Outline, trusted: Sequence[int]) -> int:
    """It serves every size and layout. LLVM adds a vectorised loop for when all the unknown steps are 1."""
    body, (inner, outer) = outline.body, outline.roles[:KERNEL_LOOPS]
    steps = tuple({"0": 0, "1": 1}.get(step) for step in inner.steps)
    loops = For(steps, inner.is_over, stops=inner.stops, hints=_HINTS), For((None,) * len(steps), outer.is_over)
    checked = frozenset(range(len(steps))).difference(trusted)
    return kernels.loops(Variant(body, loops, checked, body.resumes or body.mode is Mode.FOLD))


def _small_program(outlines: Sequence[Outline], arrays: Arrays, may_stray: bool) -> Callable[[bytes, Arrays], Any]:
    addresses, units = [], []
    for outline in outlines:
        trusted = [] if may_stray else _trusted(outline.body)
        addresses.append(_small_kernel(outline, trusted))
        units += [operand.size if k in trusted else 0 for k, operand in enumerate(outline.body.operands)]
    known = map(counted, (addresses, [array.ndim for array in arrays], units))
    return partial(runtime.entry("run_small"), runtime.runner(), *known)


def _unplanned(outlines: Sequence[Outline]) -> Callable[[bytes, Arrays], Any]:
    """Each of its two programs is compiled by the first call that needs it."""
    inside = straying = None

    def run(records: bytes, arrays: Arrays) -> Any:
        nonlocal inside, straying
        inside = inside or _small_program(outlines, arrays, False)
        failed = inside(records, arrays)
        if failed != runtime.STRAYS:
            return failed
        straying = straying or _small_program(outlines, arrays, True)
        return straying(records, arrays)

    return run


def _sort(keys: Array, buckets: int, *buffers: Array | None) -> None:
    flat = [_NOTHING if buffer is None else buffer.reshape(-1) for buffer in buffers]
    runtime.entry("sort", nogil=True)(keys.reshape(-1), buckets, *flat)


CPU = Target(Tasks, lambda builder, loop: loop, np.empty, np.asarray, np.asarray, _sort, np.zeros, _unplanned, SMALL)
