"""Options with which a kernel that has failed would pass. None is offered until a check has passed with it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from opsem.differential.errors import UsageError
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.settings import Settings
from opsem.spec import DefinitionError

_MOST_CHECKS = 6


def _guesses(failure: Failure) -> Iterator[str]:
    for text in (*[cause.narrowing for cause in failure.causes if cause.narrowing], *failure.guesses):
        yield from text.split(" or ")


def _name(guess: str) -> str:
    return guess.partition("=")[0]


def _with(settings: Settings, guesses: Mapping[str, str]) -> Settings:
    """The text that is offered is the one that is run. A dict adds to the one that was given."""
    options: dict[str, Any] = eval(f"dict({', '.join(guesses.values())})")
    options |= {name: {**getattr(settings, name), **value} for name, value in options.items() if type(value) is dict}
    return replace(settings, **options)


def advice(failure: Failure, settings: Settings, check: Callable[[Settings], Report | None]) -> list[str]:
    """Where one option only leads to another failure, that one's is added. `check` gives None if it cannot tell."""
    waiting = [{_name(guess): guess} for guess in _guesses(failure)]
    for _ in range(_MOST_CHECKS):
        if not waiting:
            break
        chosen = waiting.pop(0)
        try:
            report = check(_with(settings, chosen))
        except (UsageError, DefinitionError):  # it leaves no arguments, say
            continue
        if report is not None and report.ok:
            return [*chosen.values()]
        for further in report.failures[:1] if report is not None else ():
            waiting += [chosen | {_name(guess): guess} for guess in _guesses(further) if _name(guess) not in chosen]
    return []
