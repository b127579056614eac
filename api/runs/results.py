"""What is kept of a check, as plain data, and the journal from which an interrupted run resumes."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opsem.differential import Report

FORMAT, VERSION = "opsem-run", 1
FOLDER = Path(".opsem-runs")


@dataclass(frozen=True)
class Result:
    report: dict[str, Any]
    """As `--json` prints it."""
    text: str
    dtypes: dict[str, str]
    """The status of each dtype that was asked for."""
    interrupted: bool = False

    @classmethod
    def of(cls, report: Report, asked: Sequence[str] = ()) -> Result:
        def status(dtype: str) -> str:
            if len(asked) == 1:
                return report.status
            if any(failure.dtype == dtype for failure in report.failures):
                return "failed"
            if report.interrupted or dtype not in report.dtypes:
                return "interrupted" if report.interrupted else "not run"
            return "passed" if report.dtypes[dtype] else "undecided"

        dtypes = {dtype: status(dtype) for dtype in asked or report.dtypes}
        return cls(report.as_json(), str(report), dtypes, report.interrupted)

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
        self._is_writable = True

    def stored(self, stamps: Collection[str]) -> dict[int, Result]:
        """By the number of the check, the results that were made under one of these stamps."""
        try:
            lines = self.path.read_bytes().split(b"\n")[1:]
        except OSError:
            return {}
        found, others = {}, 0
        for line in lines:
            try:
                entry = json.loads(line)
                result = Result(**entry["result"])
                is_ours = (entry["format"], entry["version"]) == (FORMAT, VERSION) and entry["stamp"] in stamps
                if is_ours and all(folder.is_dir() for folder in result.saved):
                    found[entry["check"]] = result
                else:
                    others += 1
            except (ValueError, KeyError, TypeError):
                continue  # the run was killed as it wrote this line
        if found:
            print(
                f"resuming from {self.path}, which has {len(found)} of the checks; --fresh starts anew", file=sys.stderr
            )
        elif others:
            print(f"not resuming from {self.path}: the software or a saved case has changed since", file=sys.stderr)
        return found

    def add(self, check: int, stamp: str, result: Result) -> None:
        entry = {"format": FORMAT, "version": VERSION, "check": check, "stamp": stamp, "result": asdict(result)}
        try:
            if self._is_writable:
                FOLDER.mkdir(exist_ok=True)
                with self.path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps(entry))  # so that it never continues a line that was cut off
        except OSError as error:
            self._is_writable = False
            print(f"this run cannot be resumed, as {self.path} cannot be written: {error.strerror}", file=sys.stderr)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
            FOLDER.rmdir()
