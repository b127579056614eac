"""What is kept of a check, as plain data, and the journal from which an interrupted run resumes."""

import contextlib
import json
import os
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opsem.differential import Report

FORMAT, VERSION = "opsem-run", 1
FOLDER = Path(".opsem-runs")


def note(text: str) -> None:
    print(f"opsem: {text}", file=sys.stderr)


@dataclass(frozen=True)
class Result:
    report: dict[str, Any]
    """As `--json` prints it."""
    text: str
    dtypes: dict[str, str]
    """The status of each dtype that was asked for."""
    interrupted: bool = False

    @classmethod
    def of(cls, report: Report, dtype: str | None = None) -> Result:
        """`dtype` is the one that was asked for, which a check that was interrupted may not have reached."""
        failed = {failure.dtype for failure in report.failures}
        each = {k: "failed" if k in failed else "passed" if n else "undecided" for k, n in report.dtypes.items()}
        return cls(report.as_json(), str(report), {dtype: report.status} if dtype else each, report.interrupted)

    @property
    def status(self) -> str:
        return str(self.report["status"])

    @property
    def saved(self) -> list[Path]:
        return [Path(failure["saved"]) for failure in self.report["failures"] if failure["saved"]]


class Journal:
    """A line of JSON for each finished check of a run. The file goes when the run is complete."""

    def __init__(self, run: str) -> None:
        self.path = FOLDER / f"{run}.jsonl"
        self._mode: str | None = "w"
        """An earlier run's lines stay until there is a new one to replace them. None once writing has failed."""

    def resumed(self, stamps: Collection[str]) -> dict[int, Result]:
        """By the number of the check, the results that were made under one of these stamps."""
        if not os.path.isfile(self.path):
            return {}
        self._mode, found = "a", {}
        for line in self.path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # the run was killed as it wrote this line
                entry = json.loads(line)
                result = Result(**entry["result"])
                is_ours = (entry["format"], entry["version"]) == (FORMAT, VERSION) and entry["stamp"] in stamps
                if is_ours and all(folder.is_dir() for folder in result.saved):
                    found[entry["check"]] = result
        if found:
            note(f"resuming from {self.path}, which has {len(found)} of the checks; --fresh starts anew")
        else:
            note(f"not resuming from {self.path}: the code or a saved case has changed since")
        return found

    def add(self, check: int, stamp: str, result: Result) -> None:
        if self._mode is None:
            return
        entry = {"format": FORMAT, "version": VERSION, "check": check, "stamp": stamp, "result": asdict(result)}
        try:
            FOLDER.mkdir(exist_ok=True)
            with self.path.open(self._mode, encoding="utf-8") as file:
                file.write("\n" + json.dumps(entry))  # so that it never continues a line that was cut off
            self._mode = "a"
        except OSError as error:
            self._mode = None
            note(f"this run cannot be resumed, as {self.path} cannot be written: {error.strerror}")

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
            FOLDER.rmdir()
