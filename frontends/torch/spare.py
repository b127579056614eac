"""A process with PyTorch, for calls that may end it. This file does not import PyTorch, so both can load it at once."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import cache
from typing import Any

from opsem.differential.running.processes import Child

_IDLE = 120.0
"""The seconds after which it leaves with nothing to do."""
_lock = threading.Lock()


def _prepare() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the run that counts prints the same
    os.dup2(1, 2)
    import torch

    torch.set_num_threads(1)
    atexit.register(os._exit, 0)  # unloading PyTorch takes a second, for which the user would wait


@cache
def _child() -> Child:
    return Child(_prepare, idle=_IDLE)


def start() -> None:
    """It imports PyTorch meanwhile."""
    with _lock:
        _child().submit(bool)


def survives(seconds: float, function: Callable[..., None], *args: Any) -> bool:
    """Whether the call returns in that time."""
    with _lock:
        try:
            _child().submit(function, *args).result(seconds)
        except BrokenExecutor, TimeoutError:
            _child().shutdown()
            return False
    return True
