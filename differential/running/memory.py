"""How large a case this machine can hold."""

import math
from pathlib import Path

import psutil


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
