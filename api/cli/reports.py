"""The files of `--junit` and `--html`. They replace no input, and never show an earlier run in place of this one."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from opsem.cli import WrongCall
from opsem.differential import Report
from opsem.differential.errors import Unloadable
from opsem.differential.runs.results import Result
from opsem.loading import LoadError

type Table = Callable[[Sequence[Result]], bytes]


class ReportFiles:
    def __init__(self, paths: Mapping[Table, Path | None], subject: str) -> None:
        self._paths = {table: path for table, path in paths.items() if path}
        self._subject = subject
        self.has_begun = False
        """Whether the call has been accepted."""
        if len({os.path.realpath(path) for path in self._paths.values()}) < len(self._paths):
            raise WrongCall("--junit and --html name the same file")
        for table, path in self._paths.items():
            if path.suffix == ".py" or (path.is_file() and path.read_bytes().lstrip()[:1] not in (b"", b"<")):
                raise WrongCall(f"--{table.__name__}: {path} is not a report, and would be lost: name another file")

    def write(self, results: Sequence[Result]) -> None:
        for table, path in self._paths.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(table(results))
            except OSError as error:
                raise WrongCall(f"--{table.__name__}: {path} cannot be written to: {error.strerror}") from None

    def _write_error(self, reason: str) -> None:
        report = Report(self._subject, "opsem", seed=0, precision="standard", interrupted=True)
        self.write([Result(report.as_json(), reason, {"any": report.status}, interrupted=True)])

    @contextmanager
    def pending(self) -> Iterator[None]:
        """Meanwhile the files say that the run has not ended, which stays true if it is killed."""
        earlier = {path: path.read_bytes() for path in self._paths.values() if path.is_file()}
        try:
            self._write_error("the run did not end")
            yield
        except Exception as error:
            if self.has_begun or isinstance(error, LoadError | Unloadable):
                self._write_error(f"the run ended with an error: {error}")
            else:
                self._restore(earlier)
            raise

    def _restore(self, earlier: Mapping[Path, bytes]) -> None:
        for path in self._paths.values():
            if path in earlier:
                path.write_bytes(earlier[path])
            elif path.is_file():
                path.unlink()
