"""`opsem verify`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import opsem
from opsem.cli import values
from opsem.cli.check import _list as list_option
from opsem.cli.check import options_from, wrong_calls
from opsem.cli.output import echo_json, json_option
from opsem.cli.reports import ReportFiles
from opsem.cli.targets import WrongCall, definition_named, object_at
from opsem.differential.running.isolation import Worker
from opsem.differential.running.libraries import imported
from opsem.differential.runs import tables
from opsem.differential.runs.results import Result
from opsem.frontends.triton.proving.report import Verification
from opsem.loading import home_of, printing_to_stderr, users_code
from opsem.proofs.efforts import EFFORTS

_AS_CHECKED = {"proved": "passed", "refuted": "failed", "unknown": "undecided"}


@click.command("verify")
@click.argument("targets", nargs=-1, required=True, metavar="[REFERENCE] KERNEL")
@list_option("--shape", "shapes", read=values.shapes, metavar="8x64", help="The example, or 'a=2x3 b=3x4'.")
@list_option("--fix", "fixed", read=values.fixed, metavar="NAME=VALUE", help="An argument that is no tensor.")
@list_option("--dtype", "--dtypes", "dtypes", metavar="NAME", help="A proof in each, in place of the example's.")
@list_option("--dtype-of", read=values.named_dtypes, metavar="NAME=DTYPE", help="float32 unless given.")
@click.option("--gradients", is_flag=True, help="Also prove the backward pass.")
@list_option("--no-grad", metavar="NAME", help="An argument that the kernel gives no gradient for.")
@list_option("--inplace", read=values.receivers, metavar="NAME", help="The argument that receives each result.")
@click.option("--out", is_flag=True, help="The kernel gets a buffer for its result, as out=.")
@list_option("--overwrites", metavar="NAME", help="An argument that the kernel may spoil.")
@list_option("--sizes", read=values.sizes, metavar="NAME=SHAPE", help="As in q=...,64 or x=_,_,16.")
@list_option("--layout", "--layouts", "layouts", metavar="NAME", help="With contiguous, no other strides.")
@click.option("--keep-equal", is_flag=True, help="Axes that are equal in the example stay equal.")
@click.option("--min-size", type=int, help="No shorter axis.")
@click.option("--max-size", type=int, help="No longer axis.")
@click.option("--requires", metavar="FILE:NAME", help="A predicate, in the spec language, on the arguments.")
@click.option("--effort", type=click.Choice([*EFFORTS]))
@click.option("--save", type=click.Path(file_okay=False), help="The folder for refutations: opsem-failures.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit XML.")
@json_option
def command(targets: tuple[str, ...], junit: Path | None, as_json: bool, **given: Any) -> None:
    """Prove a launcher of Triton kernels for all sizes and strides.

    \b
    opsem verify reference.py:f kernel.py:g    bounds, races, coverage, overflow and value
    opsem verify softmax kernel.py:g           the same, against an operator
    opsem verify kernel.py:g                   all but the value

    The example is what get_inputs() returns in either file, or else is made from --shape.
    """
    if len(targets) > 2 or ":" not in targets[-1]:
        raise WrongCall("name a reference and a launcher, as in `reference.py:f kernel.py:g`, or a launcher alone")
    files = ReportFiles({tables.junit: junit}, " ".join(targets))
    with wrong_calls(), files.pending(), closing(Worker()) as worker:
        proof = worker.ask(_verified, targets, given)
    files.write(_as_results(proof))
    if as_json:
        echo_json(proof.as_json())
    else:
        click.echo(str(proof))
    sys.exit(0 if proof.ok else 1)


def _verified(targets: tuple[str, ...], given: dict[str, Any]) -> Verification:
    """This runs in the worker, so that the user's files cannot change the exit status."""
    imported("triton", "triton")
    from opsem.frontends.torch.constructing import constructed
    from opsem.frontends.torch.examples import example_args

    options = options_from(given)
    making: dict[str, Any] = {name: options.pop(name) for name in ("shapes", "fixed", "dtype_of") if name in options}
    homes = [home_of(target) for target in targets if ":" in target]
    named = [object_at(target) if ":" in target else definition_named(target) for target in targets]
    with users_code():
        *references, kernel = [constructed(each, homes[0]) for each in named]
        home = next((home for home in homes if hasattr(home, "get_inputs")), homes[0])
        example = example_args(kernel if len(homes) == 1 else references[0], home, making)
    with printing_to_stderr():
        reference = references[0] if references else None
        return opsem.verify(reference, kernel, example=example, raise_exception=False, **options)


def _as_results(proof: Verification) -> list[Result]:
    """A test for each goal."""
    results = []
    for name, goal in proof.goals.items():
        report = {
            "operator": proof.reference or proof.launcher,
            "kernel": proof.launcher,
            "status": _AS_CHECKED[goal.status],
            "seconds": proof.seconds / len(proof.goals),
            "failures": [{"message": f"{goal.status}: {goal.reason}"}] if goal.status != "proved" else [],
        }
        results.append(Result(report, str(proof), {name: goal.status}))
    return results
