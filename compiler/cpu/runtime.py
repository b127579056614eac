"""The machine code that every kernel shares, as Python functions; the count of threads; and memory for large arrays."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from opsem.compiler.cpu import jit
from opsem.compiler.cpu.records import MOST_THREADS, Pool
from opsem.compiler.steps import NotCompiled
from opsem.reference.dtypes import Array, DType
from opsem.spec.errors import SpecError

DECLINED = NotCompiled, SpecError, OverflowError, RecursionError, struct.error
"""What making a plan raises if the call is for `evaluate`, as one whose sizes do not fit a word is."""

_FASTCALL, _KEYWORDS = 0x80, 0x02
_NEW_FROM_DESCR = 94
"""Its place in the table of NumPy's C interface."""


def _forever(thing: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


_pool = _forever(np.zeros((Pool.WORDS + MOST_THREADS, 8), np.int64))
os.register_at_fork(after_in_child=lambda: _pool[Pool.BUSY :].fill(0))


def set_threads(count: int) -> None:
    """How many threads a large call may use, its caller's included."""
    if type(count) is not int or count < 1:
        raise ValueError(f"the number of threads must be a positive integer, not {count!r}")
    _pool[Pool.WANTED, 0] = min(count, MOST_THREADS)


def _default_threads() -> int:
    for name in ("OPSEM_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(name, "").strip()).isdecimal() and int(text):
            return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


set_threads(_default_threads())


def _source() -> str:
    from opsem.compiler.cpu import driver, entry, ir, stock

    code = ir.Code()
    for part in (driver, entry, stock):
        part.define(code)
    return str(code)


def _python(name: str, gives: Any, *takes: Any) -> Any:
    return ctypes.PYFUNCTYPE(gives, *takes)((name, ctypes.pythonapi))


@cache
def address(name: str) -> int:
    _load()
    return jit.address(name)


@cache
def _load() -> None:
    opened = _python("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    llvm.add_symbol(
        "opsem_new_array", opened(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)[_NEW_FROM_DESCR]
    )
    llvm.add_symbol("opsem_ndarray", id(np.ndarray))
    llvm.add_symbol("opsem_pool", _pool.ctypes.data)
    jit.load(f"runtime {sys.version_info[:2]} {sys.abiflags}", _source)


@cache
def _method(name: str, flags: int) -> Any:
    return _forever(
        (ctypes.c_size_t * 4)(
            ctypes.addressof(_forever(ctypes.create_string_buffer(name.encode()))), address(name), flags, 0
        )
    )


def _function(name: str, flags: int, own: Any = None) -> Callable[..., Any]:
    make = _python("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    with jit.LOCK:
        made: Callable[..., Any] = make(_method(name, flags), own, None)
    return made


def dispatcher(plans: dict[bytes, Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    return _function("dispatch", _FASTCALL | _KEYWORDS, (plans, otherwise))


key = _function("key", _FASTCALL | _KEYWORDS)
"""What `dispatcher` looks a call up by, or None."""
run = _function("run", _FASTCALL)
"""Runs a record on some arguments."""

LARGE = 1 << 20
_MOST_KEPT = 1 << 29
_blocks: list[Array] = []
_allocating = threading.RLock()
os.register_at_fork(before=_allocating.acquire, after_in_parent=_allocating.release, after_in_child=_allocating.release)


def large_array(shape: tuple[int, ...], dtype: DType) -> Array:
    """In the memory of an earlier one that nothing refers to any more, if there is one.

    Fresh pages cost more than most kernels do, since the system must fault them in and zero them.
    """
    size = math.prod(shape) * dtype.itemsize + 64
    with _allocating:
        for k in reversed(range(len(_blocks))):
            block = _blocks[k]
            # Every view of an array holds the block: here only the list, the name and the argument do.
            if size <= block.size <= size + size // 4 and sys.getrefcount(block) == _UNUSED:
                del _blocks[k]
                break
        else:
            block = np.empty(size, np.uint8)
        if block.size <= _MOST_KEPT:
            _blocks.append(block)
        while len(_blocks) > 256 or sum(map(len, _blocks)) > _MOST_KEPT:
            del _blocks[0]
        return np.ndarray(shape, dtype, block, -block.__array_interface__["data"][0] % 64)


def _count_references() -> int:
    blocks = [np.empty(1)]
    block = blocks[0]
    return sys.getrefcount(block)


_UNUSED = _count_references()


def release_memory() -> None:
    """Give back the memory that is kept for later results."""
    with _allocating:
        _blocks.clear()
