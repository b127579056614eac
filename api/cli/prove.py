"""`opsem prove`."""

import atexit
import gc
import math
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from opsem import names
from opsem.cli.output import echo_json, json_option, with_progress
from opsem.cli.targets import WrongCall, definition_named, definitions_in, is_place, users_code
from opsem.proofs import Proof, exporting, prove
from opsem.proofs.proving import collector_paused
from opsem.spec import Claim, Definition, DefinitionError, Operator


@click.command("prove")
@click.argument("targets", nargs=-1, metavar="[NAME | FILE | FILE:NAME]...")
@click.option(
    "--smtlib",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Also write each solver query that a proof rests on, as an SMT-LIB file.",
)
@json_option
def command(targets: tuple[str, ...], smtlib: Path | None, as_json: bool) -> None:
    """Prove operators, gradients and theorems for every size and rank.

    With no names, prove all the built-in ones. A file or module stands for all that it defines.
    The exit status is 1 unless everything is proved.
    """
    chosen = _chosen(targets) if targets else {**names.catalogue(), **names.theorems()}
    if smtlib:
        try:
            smtlib.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WrongCall(str(error)) from None
    proofs: dict[str, Proof] = {}
    width = max(map(len, chosen))
    with collector_paused(), exporting(smtlib) if smtlib else nullcontext():
        for name, definition in with_progress(chosen, "Proving"):
            with users_code(definition, only=DefinitionError):
                proof = proofs[name] = prove(definition, raise_exception=False)
            if not as_json and len(chosen) > 1:
                click.echo(f"{proof.status:8} {name:{width}} {proof.seconds:6.2f} s", file=sys.stdout)
    atexit.register(gc.freeze)  # or the interpreter's last collection takes seconds to walk the terms
    failed = [name for name, proof in proofs.items() if proof.status != "proved"]
    if as_json:
        echo_json({"theorems": [_entry(name, proof) for name, proof in proofs.items()]})
    elif len(chosen) == 1:
        click.echo(proof)
    else:
        for name in failed:
            click.echo(f"\n{proofs[name]}")
        verdict = f". Not proved: {', '.join(failed)}" if failed else ", for every size and rank"
        click.echo(f"\n{len(proofs) - len(failed)} of {len(proofs)} proved{verdict}.")
    if failed:
        raise SystemExit(1)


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


def _entry(name: str, proof: Proof) -> dict[str, Any]:
    fields = ("status", "scope", "seconds", "hypotheses", "conclusion", "assumptions", "lemmas", "counterexample")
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
