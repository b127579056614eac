"""What lets a failure be run again: its folder on disk, and its snippet."""

import contextlib
import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import safetensors.numpy

from opsem.differential import saving
from opsem.differential.cases import Case
from opsem.differential.judging.elements import as_saved
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.references import oracle_for
from opsem.differential.operators import probed_of
from opsem.differential.reporting.report import Failure
from opsem.differential.reporting.snippets import snippet, target_of
from opsem.differential.running.harness import Harness
from opsem.differential.running.libraries import Autograd, unwrapped
from opsem.differential.settings import Settings
from opsem.spec import SpecError

_CALLING = ("library", "device", "precision", "out", "inplace", "overwrites", "dtype_of", "no_grad")


def _header(case: Case, dtype: str, harness: Harness, settings: Settings, is_valid: bool) -> dict[str, Any]:
    header = {
        "operator": target_of(case.op),
        "kernel": target_of(unwrapped(harness.kernel)),
        "autograd": isinstance(harness.kernel, Autograd),
        "settings": {name: getattr(settings, name) for name in _CALLING}
        | {"validation": not is_valid, "dtypes": [dtype], "gradients": settings.gradients},
    }
    if probed := probed_of(case.op):
        header["example"] = probed.example_for(case.arguments)
    return header


def keep(failure: Failure, harness: Harness, settings: Settings) -> None:
    case = failure.case
    try:
        oracle: Oracle | None = oracle_for(case, settings.precision)
    except SpecError:
        oracle = None
    if oracle:  # it may have fitted dy to the result
        case = failure.case = replace(case, arguments=oracle.case.arguments)
    if settings.save is not None:
        header = _header(case, failure.dtype, harness, settings, oracle is not None)
        header["failure"] = {"kind": failure.kind, "message": failure.message}
        entries = [saving.entry_of(case) | (as_saved(oracle) if oracle else {})]
        # The snippet reads the first. The sign test does not depend on their order.
        entries += [saving.entry_of(other) for other in failure.pooled[:-1]]
        try:
            failure.saved = saving.save(Path(settings.save), case.op.name, header, entries)
        except OSError as error:
            failure.unsaved = f"{error}; choose another folder with save="
    failure.snippet = snippet(case, harness, oracle and oracle.slots, failure.saved, failure.flaw.emulation)


class LastCase:
    """The case that a kernel is about to get, on disk. It stays there only if the kernel ends the process."""

    def __init__(self, harness: Harness, settings: Settings, is_kept: bool) -> None:
        self._harness, self._settings = harness, settings
        self._parent = Path(settings.save).absolute() if is_kept and settings.save is not None else None
        self._files: list[IO[bytes]] = []
        self._made: list[Path] = []
        """The folders that were not there before, innermost first."""
        self._headers: dict[Any, str] = {}
        self._arguments: Any = None
        self._encoded = ""

    def _open(self, parent: Path, name: str) -> None:
        self._made = [folder for folder in (parent, *parent.parents) if not folder.exists()]
        if parent.name == Settings.save and not self._made:  # another check that is running may have made it
            self._made = [parent]
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix=f"{name}-crash-", dir=parent))
        self._files = [
            (self._folder / file).open("wb", buffering=0) for file in (saving.INDEX_FILE, saving.TENSORS_FILE)
        ]

    def write(self, case: Case) -> None:
        if self._parent is None:
            return
        try:
            if not self._files:
                self._open(self._parent, case.op.name)
            if case.arguments is not self._arguments:  # the layouts of a case share them
                index, tensors = saving.packed({}, [{"arguments": case.arguments}])
                self._arguments, self._encoded = case.arguments, json.dumps(index["cases"][0]["arguments"])
                _replace(self._files[1], safetensors.numpy.save(tensors))
            entry = f'{{"arguments": {self._encoded}, "layouts": {json.dumps(case.layouts)}}}'
            _replace(self._files[0], f'{self._header(case)}, "cases": [{entry}]}}\n'.encode())
        except OSError, TypeError:  # a folder that cannot be written to, or an argument that JSON lacks
            self.close()
            self._parent = None

    def _header(self, case: Case) -> str:
        """As JSON that lacks its closing brace."""
        key = case.dtype, case.origin and case.origin.frame.variant
        if key not in self._headers:
            dtype = str(case.dtype or self._settings.dtypes[0])
            header = _header(case, dtype, self._harness, self._settings, is_valid=not self._settings.validation)
            header["failure"] = {"kind": "crash", "message": "the process ended during this call"}
            self._headers[key] = json.dumps({"format": saving.FORMAT, "version": saving.VERSION, **header})[:-1]
        return self._headers[key]

    def close(self) -> None:
        for file in self._files:
            file.close()
        if self._files:
            shutil.rmtree(self._folder, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):  # it holds a failure
                os.rmdir(folder)
        self._files, self._made, self._arguments = [], [], None


def _replace(file: IO[bytes], contents: bytes) -> None:
    """In place: a new file for each call would cost more than the call."""
    was = file.tell()
    file.seek(0)
    file.write(contents)
    if len(contents) < was:
        file.truncate()
