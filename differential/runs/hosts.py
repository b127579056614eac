"""What each machine does for a run: it hands every check to a child process.

A check needs an interpreter to itself, and must see today's files, which a Dask worker that lives on would not.
"""

import os
import pickle
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from opsem.differential import UsageError
from opsem.differential.checker import Checker
from opsem.differential.running.isolation import Runner, Worker
from opsem.differential.running.processes import Child, ending
from opsem.differential.runs.results import Result
from opsem.differential.runs.software import THREAD_COUNTS, Software, digest, kernels_files, software, users_files
from opsem.spec.nesting import recursing

_IDLE = 60.0
"""After these seconds a child leaves, as the run that it served may have been killed."""


@dataclass(frozen=True)
class Job:
    """All that another machine needs to make the same checks."""

    token: str
    make: Callable[[Runner], list[Checker]]
    libraries: Sequence[str]
    folder: str
    files: Mapping[str, str]
    """The user's files that `make` imported, by their digests."""
    threads: Mapping[str, str]
    """Those of `THREAD_COUNTS` that the command was given."""

    def stamp(self, software: Software) -> str:
        """Of all that a result rests on, as far as that can be seen."""
        return digest(software.stamp, sorted(self.files), self.threads)


class Done(NamedTuple):
    number: int
    result: Result
    software: Software
    files: Mapping[Path, bytes]
    """The failing cases that were saved."""


class Lost(Exception):
    """The process that ran a check has died."""


class _Host:
    """The children that serve one run on this machine, one for each thread."""

    def __init__(self, libraries: Sequence[str]) -> None:
        self.software = software(libraries)
        self.children: dict[int, Child] = {}
        self.scratch = tempfile.TemporaryDirectory(prefix="opsem-run-", ignore_cleanup_errors=True)


_hosts: dict[str, _Host | None] = {}
"""By the run's token. None once it has ended."""
_lock = threading.RLock()


def begin(token: str, libraries: Sequence[str]) -> Software:
    with _lock:
        host = _hosts[token] = _hosts[token] if token in _hosts else _Host(libraries)
    if host is None:
        raise Lost("the run has ended")
    return host.software


def end(token: str) -> None:
    with _lock:
        host, _hosts[token] = _hosts.get(token), None
    if host:
        for child in host.children.values():
            child.shutdown()
        host.scratch.cleanup()


def task(token: str, job: bytes, number: int) -> Done:
    with _lock:
        found, host = begin(token, pickle.loads(job).libraries), _hosts[token]
        assert host is not None
        child = host.children.setdefault(
            threading.get_ident(), Child(partial(_prepare_child, host.scratch.name), idle=_IDLE)
        )
        running = child.submit(_check, job, number)
    try:
        result, files = running.result()
    except BrokenExecutor as error:
        raise Lost(f"its process ended with {ending(error) or 'no status'}") from None
    return Done(number, result, found, files)


# What follows runs in the child.
_worker: Worker
_waiting: dict[int, Checker] = {}


def _prepare_child(scratch: str) -> None:
    global _worker
    tempfile.tempdir = scratch  # this process ends by being killed, so its parent clears up
    _worker = Worker()


@recursing
def _check(pickled: bytes, number: int) -> tuple[Result, dict[Path, bytes]]:
    if number not in _waiting:
        _waiting.update(enumerate(_checkers(pickle.loads(pickled))))
    checker = _waiting.pop(number)
    result = Result.of(checker.run(), checker.settings.dtypes[0])
    return result, {file: file.read_bytes() for folder in result.saved for file in folder.iterdir()}


def _checkers(job: Job) -> list[Checker]:
    os.chdir(job.folder if os.path.isdir(job.folder) else tempfile.gettempdir())
    for name in THREAD_COUNTS:  # for the kernel's process, which is yet to start
        os.environ.pop(name, None)
    os.environ.update(job.threads)
    checkers = job.make(_worker)
    if job.files and (missing := job.files.keys() - users_files([*sys.modules]).keys() - kernels_files(_worker).keys()):
        file = job.files[min(missing)]
        raise UsageError(f"{file} is not the same file on {socket.gethostname()}, or has just changed")
    return checkers
