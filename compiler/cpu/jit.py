"""From IR to machine code in this process, by way of the cache on disk."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from opsem.compiler.bodies import TARGET, Body
from opsem.compiler.caching import cached, source_digest
from opsem.compiler.cpu import memory, tiles

_LEVELS = ("x86-64-v3", "x86-64-v4")
LOCK = threading.RLock()
"""Held while anything is lowered, compiled or planned. A fork waits for it."""
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@cache
def _processor() -> tuple[str, str]:
    """OPSEM_CPU names an older processor, whose instructions alone are then used."""
    named = os.environ.get("OPSEM_CPU")
    if named and named not in _LEVELS:  # LLVM ends the process on a name that it does not know
        raise ValueError(f"OPSEM_CPU is {named!r}, which is none of {', '.join(_LEVELS)}")
    return (named, "") if named else (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=2, jit=True)


@cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # the pool's threads run its code until the process ends
    return engine


def _compiled(source: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def load(name: str, source: Callable[[], str]) -> None:
    """The name must differ wherever the source can, in one version of this package."""
    key = name, source_digest(Path(__file__).parents[1]), llvmlite.__version__, llvm.get_process_triple(), _processor()
    _engine().add_object_file(llvm.ObjectFileRef.from_data(cached(repr(key), lambda: _compiled(source()))))
    _engine().finalize_object()


def address(name: str) -> int:
    return int(_engine().get_function_address(name))


@cache
def _load_moves(size: int, lanes: int) -> None:
    load(f"moves {size} {lanes}", lambda: memory.source(size, lanes, _processor()[1]))


@cache
def product_kernel(size: int) -> int:
    load(name := f"product{size}", lambda: tiles.source(name, size, _processor()[1]))
    return address(name)


@cache
def kernel(body: Body) -> int:
    loaded = [each.detail[0] for each in body.instructions if each.name == "load"]
    for form in loaded if body.mode == "CHECK" else [TARGET, *loaded]:
        _load_moves(body.sizes[form], body.lanes)
    name = f"kernel_{sha256(repr(body).encode()).hexdigest()[:32]}"

    def source() -> str:
        from opsem.compiler.cpu import kernels

        return kernels.source(name, body, _processor()[1])

    load(name, source)
    return address(name)
