"""Who may use Numba's threads, and how many."""

import os
import threading

import numba

from opsem.compiler.nests import Segment

_given = [os.environ.get(f"{owner}_NUM_THREADS", "") for owner in ("OPSEM", "NUMBA", "OMP")]
count: int = next((int(n) for n in _given if n.isdigit() and int(n)), numba.config.NUMBA_NUM_THREADS)

lock = threading.Lock()
"""Only one caller at a time uses the threads, since not all of Numba's threading layers allow more."""
if hasattr(os, "register_at_fork"):  # OpenMP would end a forked process that used them
    os.register_at_fork(after_in_child=lambda: lock.acquire(blocking=False))


def set_threads(threads: int) -> None:
    """How many threads share a large call from now on. No more run at once than Numba has."""
    global count
    if type(threads) is not int or threads < 1:
        raise ValueError(f"the number of threads must be a positive integer, not {threads!r}")
    count = threads
    Segment.plan.cache_clear()
