"""`opsem docs`."""

from pathlib import Path

import click

from opsem import names
from opsem.cli.output import echo_json, json_option, with_progress
from opsem.cli.targets import WrongCall, definitions_in, users_code
from opsem.manual import folder, pages
from opsem.manual.description import describe
from opsem.spec import DefinitionError


@click.command("docs")
@click.argument("place", metavar="[FILE]", required=False)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path("docs/operators"),
    show_default=True,
    help="The folder to write to.",
)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if a page is missing or out of date.")
@json_option
def command(place: str | None, out: Path, check: bool, as_json: bool) -> None:
    """Write a Markdown page for each built-in operator, or for each operator of a file or module, and an index.

    A file that this command did not write, or that has been edited since, is never changed.
    """
    found = names.catalogue() if place is None else definitions_in(place)
    operators = {name: definition for name, definition in found.items() if definition.noun == "operator"}
    operators = {name: operator for name, operator in operators.items() if name.isidentifier() and name[0] != "_"}
    if not operators:
        raise WrongCall(f"{place} defines no @operator")
    described = {}
    for name, operator in with_progress(operators, "Describing"):
        with users_code(operator, only=DefinitionError):
            described[name] = describe(operator, name)
    texts = {f"{name}.md": pages.markdown(entry, described) for name, entry in described.items()}
    if len({"readme.md", *map(str.casefold, texts)}) <= len(texts):
        raise WrongCall("two pages would share a file: names must differ in more than case, and none may be README")
    texts["README.md"] = pages.index(described)
    try:
        changes = folder.changes(out, texts, source="opsem.ops" if place is None else _source(place))
        if not check:
            folder.apply(changes)
    except OSError as error:
        raise WrongCall(str(error)) from None
    changed = [str(path) for path in changes]
    if as_json:
        echo_json({"pages": [str(out / name) for name in texts], "stale" if check else "changed": changed})
    elif check and changed:
        click.echo("\n".join(["Out of date:", *changed]))
    else:
        click.echo(f"{len(texts)} pages in {out}, {len(changed)} changed")
    if check and changed:
        raise SystemExit(1)


def _source(place: str) -> str:
    """The same for a file and for its name as a module."""
    return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
