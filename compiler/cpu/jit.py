"""From source to machine code. The source goes to a file in the cache, beside which Numba keeps what it compiles."""

from __future__ import annotations

import contextlib
import inspect
import operator
import re
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from numba.core.registry import cpu_target

from opsem.compiler import caching, scalars
from opsem.compiler.cpu import functions, intrinsics
from opsem.spec.nesting import recursing

_SCOPE = {**vars(intrinsics), **scalars.scope(functions.inlined)}
_SCOPE |= {"times_float32": operator.mul, "times_float64": operator.mul}
_REAL_FUNCTION = re.compile(rf"\b({'|'.join(scalars.REAL_FUNCTIONS)})_(float\d\d)")


@cache
def _setting() -> str:
    """What the machine code depends on, beside its own source and Numba's version."""
    sources = [inspect.getsource(module) for module in (scalars, functions, intrinsics)]
    return repr((sources, cpu_target.target_context.codegen().magic_tuple()))


@recursing
def compiled(source: str, compiler: Callable[..., Any], **names: Any) -> Any:
    """The function that the source defines. `compiler(**options)` is the decorator, and must compile at once."""
    digest = caching.digest(_setting() + source)
    module, path = ModuleType(f"opsem_kernel_{digest}"), caching.folder() / "kernels" / f"{digest}.py"
    names |= {f"{name}_{dtype}": functions.function(name, dtype) for name, dtype in _REAL_FUNCTION.findall(source)}
    vars(module).update(_SCOPE, **names, __name__=module.__name__)
    exec(compile(source, path, "exec"), vars(module))
    python = getattr(module, source.removeprefix("def ").partition("(")[0])
    sys.modules[module.__name__] = module  # where Numba looks for it
    with contextlib.suppress(Exception):  # a cache that is damaged or cannot be written only costs time
        if not path.exists():
            caching.write(path, source.encode())
        return compiler(cache=True, **functions.OPTIONS)(python)
    with contextlib.suppress(OSError):
        for damaged in path.parent.glob(f"__pycache__/{digest}.*"):
            damaged.unlink()
    return compiler(**functions.OPTIONS)(python)
