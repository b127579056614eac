"""How large a case this machine can hold."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

OUT_OF_MEMORY = re.compile(r"MemoryError|[Oo]ut of memory|can't allocate|RESOURCE_EXHAUSTED|bad_alloc|SIGKILL")
_USABLE = 0.7
"""The part of the free memory that one call may take. Other processes go on allocating meanwhile."""


def _of_container(name: str) -> float:
    """A container may have less than its machine."""
    try:
        return float(Path(f"/sys/fs/cgroup/memory.{name}").read_text())
    except OSError, ValueError:
        return math.inf if name == "max" else 0.0


def whole_memory() -> float:
    """In bytes."""
    return min(float(psutil.virtual_memory().total), _of_container("max"))


def free_memory() -> float:
    return min(float(psutil.virtual_memory().available), _of_container("max") - _of_container("current"))


@contextmanager
def within_free_memory() -> Iterator[None]:
    """Linux grants more memory than it has, and then kills the process. In here such a request raises an error."""
    if not psutil.LINUX:
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    most = process.memory_info().data + int(_USABLE * free_memory())
    process.rlimit(psutil.RLIMIT_DATA, (most if soft == psutil.RLIM_INFINITY else min(soft, most), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))
