"""`opsem list`."""

import click

from opsem.cli.output import echo_json, json_option
from opsem.loading import definitions_in
from opsem.manual import names
from opsem.manual.pages import summary
from opsem.spec.display.statements import signature

_KINDS = ("operator", "gradient", "definition", "theorem")


@click.command("list")
@click.argument("place", metavar="[FILE]", required=False)
@click.option("--kind", type=click.Choice(_KINDS), help="List this kind only.")
@json_option
def command(place: str | None, kind: str | None, as_json: bool) -> None:
    """List the built-in operators, gradients, definitions and theorems, or those of a file or module."""
    if place is not None:
        found = definitions_in(place)
    else:
        found = {**(names.theorems() if kind in (None, "theorem") else {}), **names.theory(), **names.catalogue()}
    steps = set(names.theory().values())  # some are operators, but not of the catalogue
    nouns = {name: "definition" if value in steps else value.noun for name, value in found.items()}
    groups = {
        f"{noun}s": {name: found[name] for name in sorted(found) if nouns[name] == noun}
        for noun in ([kind] if kind else _KINDS)
    }
    if as_json:
        echo_json(
            {
                title: [{"name": name, "signature": signature(d), "doc": d.doc} for name, d in group.items()]
                for title, group in groups.items()
            }
        )
        return
    sections = []
    for title, group in groups.items():
        width = max(map(len, group), default=0)
        lines = [f"  {name:{width}}  {summary(definition.doc)}".rstrip() for name, definition in group.items()]
        sections += ["\n".join([title.capitalize(), *lines])] if lines else []
    click.echo("\n\n".join(sections) or f"{place} defines no {kind or 'operator, gradient, definition or theorem'}.")
