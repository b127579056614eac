"""Runs a segment on the CPU: a small one as the host wrote it, and a large one by a plan, on Numba's threads."""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numba
import numpy as np

from opsem.compiler import nests
from opsem.compiler.cpu import kernels, runtime
from opsem.compiler.cpu.plans import Planner, Product, Program
from opsem.compiler.host import KERNEL_LOOPS, Target
from opsem.compiler.loops import For, Variant
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import INT64, Array

SMALL = 1 << 15
"""Fewer points than this take less time than a plan does to make."""
_BYTE, _NOTHING = np.dtype(np.uint8), np.empty(0, INT64)


class _Pool:
    """Only one caller at a time uses Numba's threads, since not all of its threading layers allow more."""

    def __init__(self) -> None:
        given = [os.environ.get(f"{owner}_NUM_THREADS", "") for owner in ("OPSEM", "NUMBA", "OMP")]
        self.threads = next((int(n) for n in given if n.isdigit() and int(n)), numba.config.NUMBA_NUM_THREADS)
        self.lock = threading.Lock()

    def close(self) -> None:
        """In a forked process, which OpenMP would end."""
        self.lock.acquire(blocking=False)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.close)


def set_threads(count: int) -> None:
    """How many threads share a large call from now on. No more run at once than Numba has."""
    if type(count) is not int or count < 1:
        raise ValueError(f"the number of threads must be a positive integer, not {count!r}")
    _pool.threads = count


def _counted(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words) + 1}q", len(words), *words)


def _small_kernel(outline: nests.Outline) -> int:
    """It serves every size and layout, and so checks each access."""
    body, operands = outline.body, range(len(outline.body.operands))
    inner, outer = outline.roles[:KERNEL_LOOPS]
    steps = tuple(None if k in inner.moves else 0 for k in operands)
    loops = (
        For(
            steps,
            inner.is_over,
            stops=inner.stops,
            hints="vectorize.predicate.enable=1 interleave.count=1 unroll.disable",
        ),
        For((None,) * len(steps), outer.is_over, hints="unroll.disable"),
    )
    return kernels.loops(Variant(body, loops, frozenset(operands), body.resumes or body.mode is Mode.FOLD))


class _Stages:
    """Consecutive programs, in the form that `run_stages` takes."""

    def __init__(self, programs: Iterable[Program]) -> None:
        self.kept, words, self.is_shared = [], list[int](), False
        for program in programs:
            self.kept += [np.array(each, INT64) for each in (program.words, [len(program.kernels), *program.kernels])]
            words += [*[each.ctypes.data for each in self.kept[-2:]], program.tasks, program.is_shared]
            self.is_shared |= program.is_shared
        self.kept.append(np.array([len(words) // 4, *words], INT64))
        self.address = self.kept[-1].ctypes.data

    def __call__(self, arrays: tuple[Array, ...], table: Array, workers: int) -> Any:
        if self.is_shared and workers > 1 and _pool.lock.acquire(blocking=False):
            try:
                return runtime.entry("run_stages", nogil=True, parallel=True)(self.address, table, workers)
            finally:
                _pool.lock.release()
        return runtime.entry("run_stages", nogil=True)(self.address, table, 1)


@np.errstate(all="ignore")
def _multiply(product: Product, arrays: tuple[Array, ...], table: Array, workers: int) -> None:
    size, views = product.dtype.itemsize, []
    for slot, start, shape, steps in product.views:
        address, strides = arrays[slot].ctypes.data + start * size, [step * size for step in steps]
        views.append(nests.viewed(address, shape, strides, product.dtype, arrays))
    np.matmul(*views)


class Segment(nests.Segment):
    def run_small(self, records: bytes, arrays: tuple[Array, ...]) -> Any:
        """The first call compiles the kernels, and leaves machine code in this method's place."""
        addresses, ranks = [*map(_small_kernel, self.outlines)], [array.ndim for array in arrays]
        vars(self)["run_small"] = partial(runtime.entry("run_small"), _counted(addresses), _counted(ranks))
        return self.run_small(records, arrays)

    def plan(self, nests: list[nests.Nest], arrays: Sequence[Any], sizes: Sequence[int], has_out: bool) -> nests.Plan:
        planner, actions = Planner(arrays, sizes, self.temporaries, has_out), list[Callable[..., Any]]()
        for is_program, group in groupby(planner.planned(nests), lambda part: isinstance(part, Program)):
            parts: Any = group
            actions += [_Stages(parts)] if is_program else [partial(_multiply, each) for each in parts]
        shared, each = planner.shared_bytes, planner.worker_bytes
        ranks, length = _counted([*[array.ndim for array in arrays], 1, 1]), 3 * (len(arrays) + 2) + 1
        fill_table = runtime.entry("fill_table")

        def run(arrays: tuple[Array, ...]) -> bool:
            table, workers = np.empty(length, INT64), _pool.threads
            arrays += np.empty(shared, _BYTE), np.empty(each * workers, _BYTE)
            fill_table(ranks, arrays, table)
            for action in actions:  # noqa: SIM110  (a generator would cost a small call more)
                if action(arrays, table, workers):
                    return True
            return False

        return run


def _sort(keys: Array, buckets: int, *buffers: Array | None) -> None:
    flat = [_NOTHING if buffer is None else buffer.reshape(-1) for buffer in buffers]
    runtime.entry("sort", nogil=True)(keys.reshape(-1), buckets, *flat)


CPU = Target(Segment, np.empty, np.asarray, np.asarray, _sort, SMALL)
