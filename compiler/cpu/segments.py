"""The CPU as a target. A small segment runs as the host wrote it, and a large one by a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opsem.compiler.cpu import kernels, runtime
from opsem.compiler.cpu.arrangements import MASKED
from opsem.compiler.cpu.plans import Tasks
from opsem.compiler.cpu.runtime import counted
from opsem.compiler.host import KERNEL_LOOPS, Target
from opsem.compiler.loops import For, Variant
from opsem.compiler.nests import Arrays, Outline
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import INT64, Array

SMALL = 1 << 15
"""Fewer points than this take less time than a plan does to make."""
_NOTHING = np.empty(0, INT64)


def _small_kernel(outline: Outline) -> int:
    """It serves every size and layout, and so checks each access."""
    body, (inner, outer) = outline.body, outline.roles[:KERNEL_LOOPS]
    steps = tuple(0 if step == "0" else None for step in inner.steps)
    loops = For(steps, inner.is_over, stops=inner.stops, hints=MASKED), For((None,) * len(steps), outer.is_over)
    return kernels.loops(Variant(body, loops, frozenset(range(len(steps))), body.resumes or body.mode is Mode.FOLD))


@dataclass
class _Unplanned:
    outlines: Sequence[Outline]

    def run(self, records: bytes, arrays: Arrays) -> Any:
        """The first call compiles the kernels, and leaves machine code in this method's place."""
        addresses, ranks = [*map(_small_kernel, self.outlines)], [array.ndim for array in arrays]
        vars(self)["run"] = partial(runtime.entry("run_small"), runtime.runner(), counted(addresses), counted(ranks))
        return self.run(records, arrays)


def _sort(keys: Array, buckets: int, *buffers: Array | None) -> None:
    flat = [_NOTHING if buffer is None else buffer.reshape(-1) for buffer in buffers]
    runtime.entry("sort", nogil=True)(keys.reshape(-1), buckets, *flat)


CPU = Target(Tasks, lambda builder, loop: loop, np.empty, np.asarray, np.asarray, _sort, np.zeros, _Unplanned, SMALL)
