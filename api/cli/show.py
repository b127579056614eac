"""`opsem show`."""

from dataclasses import asdict

import click

from opsem.cli.output import echo_json, json_option
from opsem.cli.targets import definition_named
from opsem.loading import users_code
from opsem.manual.blocks import plain
from opsem.manual.description import describe
from opsem.manual.pages import shown
from opsem.spec import DefinitionError


@click.command("show")
@click.argument("name")
@json_option
def command(name: str, as_json: bool) -> None:
    """Print the requirements, formula, gradient and proof status of an operator, definition or theorem.

    NAME is a built-in name, module:name or path/to/file.py:name.
    """
    definition = definition_named(name)
    with users_code(definition, only=DefinitionError):
        description = describe(definition)
    if as_json:
        echo_json(asdict(description))
    else:
        click.echo(plain(shown(description)))
