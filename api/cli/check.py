"""`opsem check`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from opsem.checking import LIBRARIES, Named, kernel_checks, library_checks
from opsem.cli import values
from opsem.cli.output import echo_json, json_option, progress
from opsem.cli.reports import ReportFiles
from opsem.cli.targets import WrongCall, definition_named, object_at, paired
from opsem.differential import UsageError
from opsem.differential.checker import Checker
from opsem.differential.efforts import EFFORTS
from opsem.differential.judging.typical import share
from opsem.differential.operators import probed_of
from opsem.differential.running.isolation import Runner, Worker
from opsem.differential.runs import tables
from opsem.differential.runs.results import Result, note
from opsem.differential.runs.running import Run
from opsem.differential.settings import DTYPES
from opsem.manual.names import catalogue
from opsem.reference.bounds.units import PRECISIONS
from opsem.spec import DefinitionError, Operator, SpecError
from opsem.spec.errors import did_you_mean


@contextmanager
def wrong_calls() -> Iterator[None]:
    try:
        yield
    except (UsageError, DefinitionError, SpecError) as error:
        raise WrongCall(str(error)) from None


def _libraries(given: Sequence[str]) -> list[str]:
    chosen = [*dict.fromkeys(map(str.lower, values.words(given)))]
    for name in chosen:
        if name not in LIBRARIES:
            raise WrongCall(f"--library: {name!r} is not one of {', '.join(LIBRARIES)}{did_you_mean(name, LIBRARIES)}")
    return chosen


def _list(*names: str, read: Callable[..., Any] = values.words, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, multiple=True, callback=wrong_calls()(lambda *given: read(given[-1])), **settings)


@click.command("check")
@click.argument("targets", nargs=-1, metavar="[OPERATOR KERNEL | OPERATOR...]")
@click.option("--example", metavar="FILE:NAME", help="A reference's arguments, or a function that returns them.")
@_list("--also", read=values.further, metavar="NAME=VALUE", help="A further value for an argument of the example.")
@click.option("--keep-equal", is_flag=True, help="Axes that are equal in the example stay equal.")
@_list("--library", read=_libraries, metavar="|".join(LIBRARIES), help="With a kernel, the arrays that it takes.")
@_list("--dtype", "--dtypes", "dtypes", metavar="NAME", help="float32 or the example's. Several may be, or `all`.")
@click.option("--effort", type=click.Choice(EFFORTS))
@click.option("--seed", type=int)
@click.option("--device", metavar="NAME", help="Where the arrays go, such as cuda.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="A dtype is that of the accumulator.")
@click.option("--gradients", is_flag=True, help="Also check what autograd makes of the kernel.")
@click.option("--out", is_flag=True, help="The kernel writes to a buffer that is passed as out=.")
@_list("--dtype-of", read=values.named_dtypes, metavar="NAME=DTYPE", help="For one argument, or for the result: out.")
@_list("--inplace", read=values.receivers, metavar="NAME", help="The argument that receives each result, or none.")
@_list("--no-grad", metavar="NAME", help="An argument that the kernel gives no gradient for.")
@click.option("--build", metavar="FILE:NAME", help="A function that returns a dict of the arguments that it makes.")
@_list("--sizes", read=values.sizes, metavar="NAME=SHAPE", help="As in q=...,64 or x=_,_,16, where _ is any size.")
@_list("--overwrites", metavar="NAME", help="An argument that the kernel may spoil.")
@_list("--rank", "--ranks", "ranks", read=values.ranks, metavar="N", help="Only these ranks.")
@_list("--fix", "--fixed", "fixed", read=values.fixed, metavar="NAME=VALUE", help="Only this value, as in axis=-1.")
@_list("--vary", metavar="NAME", help="Also try other values of this keyword parameter.")
@_list("--layout", "--layouts", "layouts", metavar="NAME", help="Only these layouts, such as contiguous.")
@_list("--index-dtype", "--index-dtypes", "index_dtypes", metavar="NAME", help="int64 unless given.")
@click.option("--min-size", type=int, help="No shorter axis.")
@click.option("--max-size", type=int, help="No longer axis.")
@click.option("--finite", is_flag=True, help="No NaN and no infinity.")
@click.option("--requires", metavar="FILE:NAME", help="A predicate, in the spec language, on the arguments.")
@_list("--shape", "--shapes", "shapes", read=values.shapes, metavar="8x4096", help="Also this, or 'a=2x3 b=3x4'.")
@click.option("--validation", is_flag=True, help="Also require an error for arguments that are not valid.")
@click.option("--timeout", type=float, help="The seconds after which a call has hung: 30 unless given.")
@click.option("--seconds", type=float, help="Stop each check after this long.")
@click.option("--max-failures", type=int, default=3, show_default=True, help="Stop each check after this many.")
@click.option("--save", type=click.Path(file_okay=False), help="The folder for failing cases: opsem-failures.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit XML.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a table of the verdicts.")
@click.option(
    "-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Run this many checks at once: one for each dtype."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run the checks on a Dask cluster.")
@click.option("--fresh", is_flag=True, help="Do not resume a run that was interrupted.")
@click.option("--resume", is_flag=True, help="Resume one that has code of yours: you vouch that it has not changed.")
@click.option("--results", metavar="DIR", type=click.Path(path_type=Path), help="Judge the answers to `opsem export`.")
@json_option
def command(targets: tuple[str, ...], results: Path | None, as_json: bool, **given: Any) -> None:
    """Test a kernel against an operator's definition.

    \b
    opsem check softmax my_kernels.py:my_softmax    a kernel of yours
    opsem check reference.py:f kernel.py:g          against a PyTorch reference
    opsem check reference.py kernel.py              ModelNew against Model, as in KernelBench
    opsem check --library torch                     all the kernels of a library
    opsem check --library torch softmax matmul      some of them
    opsem check softmax --results DIR               what a program in another language wrote

    Kernels run in a worker process, so a crash or a hang is a finding like any other.
    """
    files = ReportFiles({table: given.pop(table.__name__) for table in (tables.junit, tables.html)}, " ".join(targets))
    with wrong_calls(), files.pending():
        if results:
            found = [_judged(targets, results, options_from(given), as_json, files)]
        else:
            found = _run(targets, given, as_json, files)
    files.write(found)
    finish(found, as_json)


def options_from(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value not in (None, [], {})}
    options |= {name: object_at(options[name]) for name in ("requires", "build", "example") if name in options}
    if options.get("dtypes") == ["all"]:
        options["dtypes"] = DTYPES
    return options


def _judged(
    targets: Sequence[str], results: Path, options: dict[str, Any], is_quiet: bool, files: ReportFiles
) -> Result:
    from opsem.differential.exports import judge_results

    if len(targets) != 1:
        raise WrongCall(f"--results takes one operator and no kernel, as in `opsem check tile --results {results}`")
    for option in command.params:
        if options.get(option.name or "", False) is not False and option.name not in ("precision", "max_failures"):
            raise WrongCall(f"{option.opts[0]} does not go with --results: `opsem export` has chosen the cases")
    op, files.has_begun = operator_named(targets[0]), True
    report = judge_results(op, results.expanduser(), options["max_failures"], options.get("precision"))
    if not is_quiet:
        click.echo(str(report))
    return Result.of(report)


def operator_named(target: str, options: dict[str, Any] | None = None, probes: bool = False) -> Operator:
    found = definition_named(target, options, probes)
    if not isinstance(found, Operator):
        raise WrongCall(f"{target} is a {found.noun}: only an operator or a gradient has kernels")
    return found


def _checkers(targets: Sequence[str], given: dict[str, Any], runner: Runner) -> list[Checker]:
    options = options_from(given)
    libraries, targets = options.pop("library", []), paired(targets, runner)
    if len(targets) == 2 and ":" in targets[0] and targets[1] in catalogue() and not libraries:
        raise WrongCall(f"the operator comes first, as in `opsem check {targets[1]} {targets[0]}`")
    if len(targets) == 2 and (":" in targets[1] or not libraries):
        if len(libraries) > 1:
            raise WrongCall(f"--library: a kernel takes the arrays of one library, not of {' and '.join(libraries)}")
        options |= {"library": libraries[0]} if libraries else {}
        kernel = Named(targets[1])
        runner.begin(id, kernel)  # a large module takes as long to construct as its reference
        op = operator_named(targets[0], options, probes=True)
        if probed_of(op):  # it has taken these in
            options = {name: value for name, value in options.items() if name not in ("example", "also")}
        runner.ask(id, kernel)  # it is loaded on the way
        return kernel_checks(op, kernel, options, runner)
    if len(targets) > 2 and not libraries:
        raise WrongCall(f"{targets[2]!r} follows the operator and the kernel: put quotes round a value that has spaces")
    if not libraries:
        raise click.UsageError("name an operator and a kernel, as in `tile file.py:my_tile`, or give --library")
    only = [*map(operator_named, targets)]
    wanted = [*only, *[op.gradient for op in only if options["gradients"]]]
    with redirect_stdout(sys.stderr):
        if len(libraries) == 1:
            return library_checks(libraries[0], wanted, options, runner)
        # Side by side, one library may lack what another has.
        every = [checker for name in libraries for checker in library_checks(name, (), options, runner)]
    for op in only:
        if all(checker.op is not op for checker in every):
            raise WrongCall(f"none of {', '.join(libraries)} has a kernel for {op.name} in these dtypes")
    return [checker for checker in every if not wanted or checker.op in wanted]


def _run(targets: Sequence[str], given: dict[str, Any], is_quiet: bool, files: ReportFiles) -> list[Result]:
    jobs, scheduler, is_fresh, is_vouched = (given.pop(name) for name in ("jobs", "scheduler", "fresh", "resume"))
    if jobs and scheduler:
        raise WrongCall("--jobs does not go with --scheduler: a cluster runs a check on each thread of its workers")
    if is_fresh and is_vouched:
        raise WrongCall("--fresh does not go with --resume")
    # A user's code may load a compiled library or read a file, so no digest can tell that it would still do the same.
    has_users_code = given["requires"] or given["build"] or any(target not in catalogue() for target in targets)
    with closing(Worker()) as worker:
        run = Run(partial(_checkers, targets, given), worker, given["library"], (targets, sorted(given.items())))
        files.has_begun = True
        if is_fresh:
            run.journal.remove()
        shown = len(run.names) if is_quiet else 0
        steps = run.steps(jobs or 1, scheduler, resumes=is_vouched or not has_users_code)
        with suppress(KeyboardInterrupt), closing(steps), progress(len(run.names), "checking", least=1) as show_bar:
            for name, checker in zip(run.names, run.checkers, strict=True):
                checker.watcher = partial(_show_part, show_bar, run, name)
            for number in steps:
                shown = _show(run, shown)
                show_bar(len(run.done), run.names[number])
    results = run.results()
    _show(run, shown)
    if os.path.isfile(run.journal.path):
        note(f"to go on from here, run the same command{' with --resume' if has_users_code else ''}")
    return results


def _show_part(show_bar: Callable[[float, str], None], run: Run, name: str, cases: int, part: float) -> None:
    show_bar(len(run.done) + min(part, 0.99), f"{name}: {cases:,} cases")


def _show(run: Run, number: int) -> int:
    """Print the results from this one on, in the order of the checks however they end. Gives the next to print."""
    is_one_kernel = len({id(checker.kernel) for checker in run.checkers}) == 1
    while number in run.done:
        result = run.done[number]
        is_brief = not is_one_kernel and result.status in ("passed", "unsupported")
        if result.report["cases"] or result.status == "undecided" or len(run.names) == 1:
            click.echo(_line(run.names[number], result) if is_brief else result.text)
        number += 1
    return number


def _line(name: str, result: Result) -> str:
    report, gaps = result.report, result.report["not_covered"]
    is_exact = not any(count for how, count in report["entries"].items() if how.startswith("within"))
    judged = "exact" if is_exact else f"resolution {share(float(report['resolution'] or 0))}"
    details = [f"{report['cases']:>5,} cases, {judged}", *gaps] if report["ok"] else gaps[-1:]
    return f"{result.status:<12}{name:<31} {'; '.join(details)}"


def finish(results: Sequence[Result], as_json: bool) -> None:
    is_well = {result.status for result in results} - {"unsupported"} == {"passed"}
    if as_json:
        echo_json({"ok": is_well, "checks": [result.report for result in results]})
    elif len(results) != 1:
        click.echo(tables.tally(results))
    sys.exit(130 if any(result.interrupted for result in results) else 0 if is_well else 1)
