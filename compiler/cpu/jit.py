"""From source to machine code for this processor."""

import inspect
import operator
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba.core.registry import cpu_target

from opsem.compiler import caching, scalars
from opsem.compiler.cpu import functions, intrinsics

_SCOPE = {**vars(intrinsics), **scalars.scope(functions.inlined)}
_SCOPE |= {"times_float32": operator.mul, "times_float64": operator.mul}
_REAL_FUNCTION = re.compile(rf"\b({'|'.join(scalars.REAL_FUNCTIONS)})_(float\d\d)")


@cache
def _setting() -> str:
    """What the machine code depends on, beside its own source and Numba's version."""
    sources = [inspect.getsource(module) for module in (scalars, functions, intrinsics)]
    return repr((sources, cpu_target.target_context.codegen().magic_tuple()))


def compiled(source: str, compiler: Callable[..., Any], **names: Any) -> Any:
    """As `caching.compiled`, with the names that kernels use and some more."""
    names |= {f"{name}_{dtype}": functions.function(name, dtype) for name, dtype in _REAL_FUNCTION.findall(source)}
    return caching.compiled(source, _SCOPE | names, _setting(), partial(compiler, **functions.OPTIONS))
