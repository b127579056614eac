"""`opsem prove`."""

import atexit
import gc
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import click

from opsem.cli.output import echo_json, json_option, progress
from opsem.cli.targets import WrongCall, definition_named, is_place
from opsem.loading import definitions_in, users_code
from opsem.manual import names
from opsem.proofs import exporting, prove
from opsem.proofs.efforts import EFFORTS
from opsem.proofs.proving import collector_paused
from opsem.spec import Claim, Definition, DefinitionError, Operator

_WORKERS, _NEIGHBOURS = min(os.cpu_count() or 1, 4), 12


@click.command("prove")
@click.argument("targets", nargs=-1, metavar="[NAME | FILE | FILE:NAME]...")
@click.option(
    "--smtlib",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Also write each solver query that a proof rests on, as an SMT-LIB file.",
)
@click.option("--effort", type=click.Choice(EFFORTS), default="standard", help="How soon to give up on each.")
@json_option
def command(targets: tuple[str, ...], effort: str, smtlib: Path | None, as_json: bool) -> None:
    """Prove operators, gradients and theorems for every size and rank.

    With no names, prove all the built-in ones. A file or module stands for all that it defines.
    The exit status is 1 unless everything is proved.
    """
    chosen = _chosen(targets) if targets else {**names.catalogue(), **names.theorems()}
    entries = []
    width = max(map(len, chosen))
    # A user's file may do anything on import, so only the built-in ones are shared out.
    is_shared_out = not targets and not smtlib and _WORKERS > 1
    with no_collections(), exporting(smtlib) if smtlib else nullcontext(), progress(len(chosen), "Proving") as show:
        in_turn = starmap(partial(_proved, effort), chosen.items())
        for entry in _in_processes(effort, list(chosen)) if is_shared_out else in_turn:
            entries.append(entry)
            show(len(entries), entry["name"])
            if not as_json and len(chosen) > 1:
                click.echo(f"{entry['status']:8} {entry['name']:{width}} {entry['seconds']:6.2f} s", file=sys.stdout)
    failed = {entry["name"]: entry["report"] for entry in entries if entry["status"] != "proved"}
    if as_json:
        echo_json({"theorems": entries})
    elif len(chosen) == 1:
        click.echo(entries[0]["report"])
    else:
        for report in failed.values():
            click.echo(f"\n{report}")
        verdict = f". Not proved: {', '.join(failed)}" if failed else ", for every size and rank"
        click.echo(f"\n{len(entries) - len(failed)} of {len(entries)} proved{verdict}.")
    if failed:
        raise SystemExit(1)


@contextmanager
def no_collections() -> Iterator[None]:
    """Proofs leave so many terms that each full collection of garbage takes seconds, the one at exit included."""
    with collector_paused():
        yield
        gc.freeze()  # with the next line, this makes them all old without walking them
        gc.unfreeze()
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())  # Triton would print a page about leaks


def _chosen(targets: tuple[str, ...]) -> dict[str, Definition]:
    chosen: dict[str, Definition] = {}
    for target in targets:
        found = definitions_in(target) if is_place(target) else {target.rpartition(":")[2]: definition_named(target)}
        provable = {name: value for name, value in found.items() if isinstance(value, Operator | Claim)}
        if not provable:
            raise WrongCall(f"there is nothing to prove: {target} has no @operator, @gradient or @theorem")
        for name, definition in provable.items():
            if definition not in chosen.values():
                chosen[f"{target.rpartition(':')[0] or target}:{name}" if name in chosen else name] = definition
    return chosen


def _in_processes(effort: str, chosen: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Neighbours need the same lemmas, so they go to one process."""
    from opsem.differential.running.processes import Child

    batches = [chosen[start : start + _NEIGHBOURS] for start in range(0, len(chosen), _NEIGHBOURS)]
    with Child(gc.disable, count=_WORKERS) as pool:
        yield from chain.from_iterable(pool.map(partial(_each_proved, effort), batches))


def _each_proved(effort: str, batch: Sequence[str]) -> list[dict[str, Any]]:
    return [_proved(effort, name) for name in batch]


def _proved(effort: str, name: str, given: Definition | None = None) -> dict[str, Any]:
    definition = given or names.built_in(name)
    with users_code(definition, only=DefinitionError):
        proof = prove(definition, effort=effort, raise_exception=False)
    fields = (
        "status",
        "scope",
        "seconds",
        "hypotheses",
        "conclusion",
        "assumptions",
        "lemmas",
        "tested",
        "counterexample",
    )
    return {
        "name": name,
        **{field: _plain(getattr(proof, field)) for field in fields},
        "goals": [{"title": goal.title, "status": goal.status} for goal in proof.goals],
        "report": str(proof),
    }


def _plain(value: Any) -> Any:
    """JSON has no arrays of rank 0, fractions, functions or infinities."""
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        values = _plain(value.tolist())
        return {"shape": value.shape, "values": values} if hasattr(value, "__len__") else values
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    is_json = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)
