"""What the verbs share in how they answer."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import click

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")


def echo_json(document: Mapping[str, Any]) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def with_progress(named: Mapping[str, T], doing: str) -> Iterator[tuple[str, T]]:
    """The items, under a progress bar if stderr is a terminal."""
    if len(named) < 2 or not sys.stderr.isatty():
        yield from named.items()
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn(doing), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Rich lifts what is printed above the bar, by way of stderr: that is only right if stdout is the terminal too.
    # Its refreshing thread stays off, since a second thread could collect the solver's objects in mid-query.
    console, lifts = Console(stderr=True), sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=lifts) as bar:
        task = bar.add_task("", total=len(named))
        for name, value in named.items():
            bar.update(task, description=name, refresh=True)
            yield name, value
            bar.advance(task)
