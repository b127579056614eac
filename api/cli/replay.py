"""`opsem replay`."""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import click

from opsem.checking import Named
from opsem.cli.check import finish, operator_named, wrong_calls
from opsem.cli.output import echo_json, json_option
from opsem.cli.targets import WrongCall, object_at
from opsem.differential.checker import Checker
from opsem.differential.conventions import autograd
from opsem.differential.running.isolation import Worker
from opsem.differential.running.libraries import imported
from opsem.differential.runs.results import Result
from opsem.differential.saving import load
from opsem.differential.settings import settings_from
from opsem.loading import printing_to_stderr
from opsem.spec import Gradient


@click.command("replay")
@click.argument("case", type=click.Path(path_type=Path))
@click.argument("kernel", required=False)
@click.option("--operator", metavar="NAME", help="The operator, if it has moved or had no name.")
@click.option("--timeout", type=float, default=30.0, show_default=True, help="The seconds after which it has hung.")
@json_option
def command(case: Path, kernel: str | None, operator: str | None, timeout: float, as_json: bool) -> None:
    """Run a saved case again, on the kernel that failed it or on KERNEL.

    The case names that kernel's file, which a worker imports. The exit status is 1 if the case still fails.
    """
    with wrong_calls(), closing(Worker()) as worker:
        saved = load(case)
        if "goal" in saved.index:
            _replay_refutation(case, kernel or saved.field("kernel", str | None), worker, as_json)
        operator = operator or saved.field("operator", str | None)
        if operator and kernel and "<-" in operator:  # a module gets the weights of the reference
            kernel = f"{operator.partition('<-')[2]}->{kernel}"
        kernel = kernel or saved.field("kernel", str | None)
        if operator is None:
            raise WrongCall("the case's operator has no name that can be imported: add --operator file.py:name")
        if kernel is None:
            raise _no_kernel(case)
        example = saved.field("example", dict | None)
        op = operator_named(operator, example, probes=bool(example and example.get("form")))
        settings = settings_from({**saved.field("settings", dict), "timeout": timeout})
        function: Callable[..., Any] = Named(kernel)
        if saved.field("autograd", bool) and isinstance(op, Gradient):
            function = autograd(op.of, function, settings.convention)
        report = Checker(op, function, settings, worker).replay(saved.cases(op))
    if not as_json:
        click.echo(str(report))
    finish([Result.of(report)], as_json)


def _no_kernel(case: Path) -> WrongCall:
    return WrongCall(f"the case's kernel has no name that can be imported: run opsem replay {case} file.py:name")


def _replay_refutation(case: Path, kernel: str | None, worker: Worker, as_json: bool) -> NoReturn:
    """One that `verify` saved."""
    if kernel is None:
        raise _no_kernel(case)
    fault = worker.ask(_fault, case, kernel)
    if as_json:
        echo_json({"ok": fault is None, "kernel": kernel, "message": fault})
    else:
        click.echo(f"{kernel}: failed\n  {fault}" if fault else f"{kernel}: passed this case")
    sys.exit(1 if fault else 0)


def _fault(case: Path, kernel: str) -> str | None:
    imported("triton", "triton")
    from opsem.frontends.triton.proving.saving import replayed

    with printing_to_stderr():
        return replayed(load(case), object_at(kernel))
