"""Numba's cache on disk, for generated source. It is safe to share between processes and versions, or to delete."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from opsem.spec.nesting import recursing


@recursing
def compiled(source: str, scope: dict[str, Any], setting: str, compiler: Callable[..., Any]) -> Any:
    """The function that the source defines. `compiler(cache=...)` is the decorator, and must compile at once.

    Numba keeps machine code beside a source file, so one is written. `setting` is all else that the code depends on.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("OPSEM_CACHE_DIR") or Path(home, "opsem"))
    module = ModuleType(name := f"opsem_{sha256((setting + source).encode()).hexdigest()[:40]}")
    path, sys.modules[name] = folder / f"{name}.py", module  # where Numba looks for it
    vars(module).update(scope, __name__=name)
    exec(compile(source, path, "exec"), vars(module))
    python = getattr(module, source.removeprefix("def ").partition("(")[0])
    with contextlib.suppress(Exception):  # a cache that is damaged or cannot be written only costs time
        if not path.exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as file:
                file.write(source)
            os.replace(file.name, path)  # other processes see all of it or none
        return compiler(cache=True)(python)
    with contextlib.suppress(OSError):
        for damaged in folder.glob(f"__pycache__/{name}.*"):
            damaged.unlink()
    return compiler(cache=False)(python)
