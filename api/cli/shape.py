"""`opsem shape`."""

from dataclasses import asdict
from typing import Any

import click

from opsem.cli.output import echo_json, json_option
from opsem.cli.targets import WrongCall, definition_named
from opsem.inference import Each, Mismatch, shape, written
from opsem.spec import Definition, Operator, SpecError


@click.command("shape", context_settings={"ignore_unknown_options": True})
@click.argument("name", metavar="OPERATOR")
@click.argument("arguments", nargs=-1)
@json_option
def command(name: str, arguments: tuple[str, ...], as_json: bool) -> None:
    """Infer the shape of a result, on numbers or symbols.

    Give the operator's arguments in order, with a shape in place of each tensor, and options as NAME=VALUE.
    A shape is 2,3 or 2x3 or "(2, 3)" or "[2,3]", and "" has rank 0. A name stands for any natural number.

    \b
      opsem shape add n,1,3 m,3
      opsem shape sum_axis batch,t,64 -1
    """
    operator = definition_named(name)
    if not isinstance(operator, Operator):
        raise WrongCall(f"{name} is a {operator.noun}, and only an operator or a gradient has a shape")
    positional, options = _parsed(operator, arguments)
    try:
        found = shape(operator, *positional, **options)
    except Mismatch as mismatch:
        echo_json({"ok": False, "error": str(mismatch)}) if as_json else click.echo(mismatch)
        raise SystemExit(1) from None
    except SpecError as error:
        raise WrongCall(str(error)) from None
    if as_json:
        results = [asdict(result) if isinstance(result, Each) else result for result in found.results]
        echo_json({"ok": True, "results": results, "conditions": found.conditions, "notes": found.notes})
    else:
        click.echo("\n".join([*map(written, found.results), *[f"if {c}" for c in found.conditions], *found.notes]))


def _parsed(operator: Definition, arguments: tuple[str, ...]) -> tuple[list[Any], dict[str, Any]]:
    choices = {p.name: {str(choice).lower(): choice for choice in p.choices} for p in operator.parameters}

    def value(name: str, text: str) -> Any:
        return choices.get(name, {}).get(text.lower(), text)

    positional: list[Any] = []
    options: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if argument.startswith("--"):
            raise click.NoSuchOption(name, possibilities=["--json"])
        if equals and name in options:
            raise WrongCall(f"{name} is given twice")
        if equals:
            options[name] = value(name, text)
        else:
            positional.append(value([*choices, ""][min(len(positional), len(choices))], argument))
    return positional, options
