"""`opsem check`."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from opsem.checking import Named, junit, library_checks
from opsem.cli.output import echo_json, json_option, with_progress
from opsem.cli.targets import WrongCall, definition_named, object_at
from opsem.differential import Report, UsageError
from opsem.differential.checker import Checker
from opsem.differential.isolation import Worker
from opsem.differential.settings import DTYPES, EFFORTS, settings_from
from opsem.kernels.bindings import LIBRARIES
from opsem.reference.bounds_units import PRECISIONS
from opsem.spec import DefinitionError, Operator


def _words(_context: Any, _option: Any, given: Sequence[str]) -> list[str]:
    return [word for text in given for word in re.split(r"[,\s]+", text) if word]


def _numbers(text: str) -> tuple[int, ...]:
    """2x3, (2, 3) or [2,3]."""
    try:
        return tuple(int(word) for word in re.split(r"[x×,\s]+", text.strip("()[] ")) if word)
    except ValueError:
        raise WrongCall(f"expected whole numbers, as in 2x3, not {text!r}") from None


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return _numbers(text) if re.fullmatch(r"\d+([x×]\d+)+", text) else float(text) if text.endswith("inf") else text


def _fixed(_context: Any, _option: Any, given: Sequence[str]) -> dict[str, Any]:
    for text in given:
        if "=" not in text:
            raise WrongCall(f"--fix takes NAME=VALUE, as in axis=-1, not {text!r}")
    return {name.strip(): _value(value.strip()) for name, _, value in (text.partition("=") for text in given)}


def _shapes(_context: Any, _option: Any, given: Sequence[str]) -> list[Any]:
    def one(text: str) -> Any:
        _, *named = re.split(r"[,;\s]*(\w+)\s*=", text)
        if named:
            return {name: _numbers(shape) for name, shape in zip(named[::2], named[1::2], strict=True)}
        return [*map(_numbers, text.split(";"))]

    return [*map(one, given)]


def _list(*names: str, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(*names, multiple=True, **{"callback": _words, **settings})


@click.command("check")
@click.argument("targets", nargs=-1, metavar="[OPERATOR KERNEL | OPERATOR...]")
@click.option("--library", type=click.Choice(LIBRARIES), help="With a kernel, the arrays that it takes.")
@_list("--dtype", "--dtypes", "dtypes", metavar="NAME", help="float32 unless given. Several may be, or `all`.")
@click.option("--effort", type=click.Choice(EFFORTS))
@click.option("--seed", type=int)
@click.option("--device", metavar="NAME", help="Where the arrays go, such as cuda.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="A dtype is that of the accumulator.")
@click.option("--gradients", is_flag=True, help="Also check what autograd makes of the kernel.")
@click.option("--out", is_flag=True, help="The kernel writes to a buffer that is passed as out=.")
@click.option("--inplace", metavar="NAME", help="The kernel leaves its result in this argument.")
@_list("--overwrites", metavar="NAME", help="An argument that the kernel may spoil.")
@_list("--rank", "--ranks", "ranks", metavar="N", help="Only these ranks.")
@_list("--fix", "--fixed", "fixed", callback=_fixed, metavar="NAME=VALUE", help="Only this value, as in axis=-1.")
@_list("--vary", metavar="NAME", help="Also try other values of this keyword parameter.")
@_list("--layout", "--layouts", "layouts", metavar="NAME", help="Only these layouts, such as contiguous.")
@_list("--index-dtype", "--index-dtypes", "index_dtypes", metavar="NAME", help="int64 unless given.")
@click.option("--min-size", type=int, help="No shorter axis.")
@click.option("--max-size", type=int, help="No longer axis.")
@click.option("--finite", is_flag=True, help="No NaN and no infinity.")
@click.option("--requires", metavar="FILE:NAME", help="A predicate, in the spec language, on the arguments.")
@_list(
    "--shape", "--shapes", "shapes", callback=_shapes, metavar="8x4096", help="Also this. For several: 'a=2x3 b=3x4'."
)
@click.option("--validation", is_flag=True, help="Also require an error for arguments that are not valid.")
@click.option("--timeout", type=float, help="The seconds after which a call has hung: 30 unless given.")
@click.option("--seconds", type=float, help="Stop each check after this long.")
@click.option("--max-failures", type=int, default=3, show_default=True, help="Stop each check after this many.")
@click.option("--save", type=click.Path(file_okay=False), help="The folder for failing cases: opsem-failures.")
@click.option("--junit", "junit_file", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit XML.")
@json_option
def command(targets: tuple[str, ...], junit_file: Path | None, as_json: bool, **given: Any) -> None:
    """Test a kernel against an operator's definition.

    \b
    opsem check softmax my_kernels.py:my_softmax    a kernel of yours
    opsem check --library torch                     all the kernels of a library
    opsem check --library torch softmax matmul      some of them

    Kernels run in a worker process, so a crash or a hang is a finding like any other.
    """
    options = {name: value for name, value in given.items() if value not in (None, [], {})}
    if "ranks" in options:
        options["ranks"] = _numbers(",".join(options["ranks"]))
    if "requires" in options:
        options["requires"] = object_at(options["requires"])
    if options.get("dtypes") == ["all"]:
        options["dtypes"] = DTYPES
    with wrong_calls(), closing(Worker()) as worker:
        checkers = _checkers(targets, options, worker)
        _write(junit_file, [])  # a folder that cannot be written to is better known now
        reports = _run(checkers, is_quiet=as_json)
    _write(junit_file, reports)
    finish(reports, as_json)


@contextmanager
def wrong_calls() -> Iterator[None]:
    try:
        yield
    except (UsageError, DefinitionError) as error:
        raise WrongCall(str(error)) from None


def operator_named(target: str) -> Operator:
    found = definition_named(target)
    if not isinstance(found, Operator):
        raise WrongCall(f"{target} is a {found.noun}: only an operator or a gradient has kernels")
    return found


def _checkers(targets: Sequence[str], options: dict[str, Any], worker: Worker) -> list[Checker]:
    if len(targets) == 2 and (":" in targets[1] or "library" not in options):
        op, kernel = operator_named(targets[0]), Named(targets[1])
        object_at(targets[1])
        return [Checker(op, kernel, settings_from(options), worker)]
    if "library" not in options:
        raise click.UsageError("name an operator and a kernel, as in `tile file.py:my_tile`, or give --library")
    only = [*map(operator_named, targets)]
    only += [op.gradient for op in only if options["gradients"]]
    with redirect_stdout(sys.stderr):
        return library_checks(options.pop("library"), only, options, worker)


def _run(checkers: Sequence[Checker], is_quiet: bool) -> list[Report]:
    reports: list[Report] = []
    named = {f"{checker.op.name} {' '.join(checker.settings.dtypes)}": checker for checker in checkers}
    try:
        for name, checker in with_progress(named, "checking"):
            reports.append(report := checker.report)
            try:
                checker.run()
            finally:
                is_brief = len(checkers) > 1 and report.status in ("passed", "unsupported")
                if not is_quiet and (report.cases or report.interrupted):
                    click.echo(_line(name, report) if is_brief else str(report))
    except KeyboardInterrupt:
        for report in reports[-1:]:
            report.interrupted = True
    return reports


def _line(name: str, report: Report) -> str:
    judged = f"worst entry at {report.worst:.2f} of its bound" if report.entries["within a bound"] else "exact"
    details = [f"{report.cases:>5,} cases, {judged}", *report.gaps] if report.ok else report.gaps[-1:]
    return f"{report.status:<12}{name:<32}{'; '.join(details)}"


def _write(path: Path | None, reports: Sequence[Report]) -> None:
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(junit(reports))
        except OSError as error:
            raise WrongCall(f"--junit: {error}") from None


def finish(reports: Iterable[Report], as_json: bool) -> None:
    reports = list(reports)
    counts = Counter(report.status for report in reports)
    is_well = bool(counts["passed"]) and counts["passed"] + counts["unsupported"] == len(reports)
    if as_json:
        echo_json({"ok": is_well, "checks": [report.as_json() for report in reports]})
    elif len(reports) != 1:
        click.echo(", ".join(f"{count} {status}" for status, count in counts.items() if count) or "nothing was checked")
    sys.exit(130 if any(report.interrupted for report in reports) else 0 if is_well else 1)
