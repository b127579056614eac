"""What the verbs share in how they answer."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")


def echo_json(document: Mapping[str, Any]) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def progress(total: int, doing: str, least: int = 2) -> Iterator[Callable[[float, str], None]]:
    """A bar, if stderr is a terminal. Gives a function that shows how many are done, and the name of one."""
    if total < least or not sys.stderr.isatty():
        yield lambda _done, _name: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn(doing), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Rich lifts what is printed above the bar, by way of stderr: that is only right if stdout is the terminal too.
    # Its refreshing thread stays off, since a second thread could collect the solver's objects in mid-query.
    console, lifts = Console(stderr=True), sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=lifts) as bar:
        task = bar.add_task("", total=total)
        bar.refresh()
        yield lambda done, name: bar.update(task, completed=done, description=name, refresh=True)
