"""`opsem export`."""

from pathlib import Path
from typing import Any

import click

from opsem.checking import settings_for
from opsem.cli import check
from opsem.cli.output import echo_json, json_option
from opsem.differential.exports import export
from opsem.differential.saving import RESULTS_FILE, TENSORS_FILE

_WHICH_CASES = (
    *("dtypes", "effort", "seed", "precision", "ranks", "fixed", "vary", "index_dtypes", "dtype_of", "no_grad"),
    *("min_size", "max_size", "finite", "requires", "shapes", "sizes", "build"),
)


@click.command("export", params=[option for option in check.command.params if option.name in _WHICH_CASES])
@click.argument("operator")
@click.option("--out", "folder", required=True, metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@json_option
def command(operator: str, folder: Path, as_json: bool, **given: Any) -> None:
    """Write the tester's cases, expected results and bounds, for a kernel in another language.

    Your program reads them and writes results.safetensors beside them. `opsem check OPERATOR --results DIR` then
    judges it. docs/porting.md gives the format.
    """
    folder = folder.expanduser()
    with check.wrong_calls():
        op = check.operator_named(operator)
        index = export(op, settings_for(op, check.options_from(given)), folder)
    count, size = len(index["cases"]), (folder / TENSORS_FILE).stat().st_size
    if as_json:
        echo_json({"folder": str(folder), "cases": count, **{key: index[key] for key in ("id", "not_covered")}})
        return
    click.echo(f"{folder}: {count:,} cases of {index['name']}, {size / 1e6:.1f} MB")
    for gap in index["not_covered"]:
        click.echo(f"not covered: {gap}")
    click.echo(f"write {folder / RESULTS_FILE}, then run: opsem check {operator} --results {folder}")
