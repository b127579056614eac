"""The one process pool: for isolated kernels, `--jobs`, a cluster's workers and the library's proofs."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from multiprocessing import current_process
from multiprocessing.util import Finalize
from typing import Any

import psutil

_NO_RECYCLING = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
"""loky would take a library's import or a large case for a leak, and start the process anew."""
_QUIET_TRACKER = "ignore:resource_tracker"
"""It clears up after a process that was killed, which needs no word to the user."""
_STOPPING = 0.5
"""Seconds that a process gets to stop. The signal takes effect only when it next runs."""


class Child(Executor):
    """Runs calls in turn. Its death fails the futures that are open, and the next call starts it anew."""

    def __init__(
        self,
        prepare: Callable[[], None],
        env: Mapping[str, str] | None = None,
        idle: float | None = None,
        count: int = 1,
    ) -> None:
        """`env` holds defaults for its environment, and after `idle` seconds with no call it leaves.

        With a `count`, that many share the calls.
        """
        self._env = {name: os.environ.get(name, value) for name, value in (_NO_RECYCLING | {**(env or {})}).items()}
        self._prepare, self._idle, self._count = prepare, idle, count
        self._pool: Any = None
        if idle is not None:  # at its end, a process of `multiprocessing` would wait that long for this one
            Finalize(None, self.shutdown, exitpriority=100)

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        import loky

        if self._pool is None:
            sys.warnoptions += [_QUIET_TRACKER] * (_QUIET_TRACKER not in sys.warnoptions)
            # A pool's workers are daemons, which may have no child lest it outlive them. Ours leave with their parent.
            current_process().daemon = False
            start = self._prepare, os.getpid()
            self._pool = loky.ProcessPoolExecutor(
                self._count, initializer=_begin, initargs=start, env=self._env, timeout=self._idle
            )
        try:
            future: Future[T] = self._pool.submit(fn, *args, **kwargs)
        except BrokenExecutor:
            self.shutdown()
            return self.submit(fn, *args, **kwargs)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """At once, with any process that it has started."""
        pool, self._pool = self._pool, None
        if pool is None:
            return
        for pid in list(pool._processes):
            _kill_with_descendants(pid)
        pool.shutdown(wait, kill_workers=True)


def _kill_with_descendants(pid: int) -> None:
    """Each is stopped first, or it would replace the children that it loses, and the new ones would be missed."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.suspend()
        deadline = time.monotonic() + _STOPPING
        while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) and time.monotonic() < deadline:
            time.sleep(0.001)
        for child in process.children():
            _kill_with_descendants(child.pid)
        process.kill()


def ending(error: BrokenExecutor) -> str:
    """How a child ended, as in SIGKILL(-9), if that is known."""
    found = re.search(r"exit codes of the workers are \{(.+?)\}", str(error))
    return found[1] if found else ""


def _begin(prepare: Callable[[], None], parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, once it has said what was found
    os.dup2(2, 1)  # what a kernel prints must not get into a report
    sys.stdout = sys.stderr

    def leave_with_parent() -> None:
        while os.getppid() == parent and psutil.pid_exists(parent):  # Windows keeps a dead parent's number
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    prepare()
