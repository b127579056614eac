"""How large a case this machine can hold."""

import contextlib
from pathlib import Path

import psutil


def free_memory() -> float:
    """In bytes. A container may have less than its machine."""
    free = float(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        most, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
        free = min(free, most - used)
    return free
