"""Options with which a kernel that has failed would pass. Each is tried in a check of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import opsem.differential.structures as structures
from opsem.differential.errors import UsageError
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.settings import Settings
from opsem.spec import DefinitionError

_MOST_CHECKS = 6


def _guesses(failure: Failure) -> Iterator[str]:
    for cause in failure.causes:
        yield from cause.narrowing.split(" or ") if cause.narrowing else ()


def _name(guess: str) -> str:
    return guess.partition("=")[0]


def _with(settings: Settings, guesses: Mapping[str, str]) -> Settings:
    """The text that is offered is the one that is run. A dict adds to the one that was given."""
    options: dict[str, Any] = eval(f"dict({', '.join(guesses.values())})", {"structures": structures})
    for name, value in options.items():
        if type(value) is dict and isinstance(given := getattr(settings, name), Mapping):
            options[name] = {**given, **value}
    return replace(settings, **options)


def advice(failure: Failure, settings: Settings, check: Callable[[Settings], Report | None]) -> tuple[list[str], bool]:
    """With whether a check has passed with them. If none has, they are the first with which none has failed.

    Where one option only leads to another failure, that one's is added. `check` gives None if they will not do.
    """
    waiting, unfinished = [{_name(guess): guess} for guess in _guesses(failure)], list[str]()
    for _ in range(_MOST_CHECKS):
        if not waiting:
            break
        chosen = waiting.pop(0)
        try:
            report = check(_with(settings, chosen))
        except UsageError, DefinitionError:  # it leaves no arguments, say
            continue
        except TimeoutError:
            return unfinished or [*chosen.values()], False
        if report is None:
            continue
        if report.ok:
            return [*chosen.values()], True
        if not report.failures:
            unfinished = unfinished or [*chosen.values()]
        for further in report.failures[:1]:
            waiting += [chosen | {_name(guess): guess} for guess in _guesses(further) if _name(guess) not in chosen]
    return unfinished, False


def whole_call(reference: str, kernel: str, asked: Mapping[str, Any], advised: Sequence[str]) -> str:
    """A check with an example, with the options that it had and those that are advised."""

    def shown(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key!r}: {shown(part)}" for key, part in value.items()) + "}"
        return getattr(value, "__name__", "...").replace("<lambda>", "...") if callable(value) else repr(value)

    options = {name: shown(value) for name, value in asked.items()}
    for name, _, text in (each.partition("=") for each in advised):
        is_merged = text.startswith("{") and isinstance(asked.get(name), Mapping) and bool(asked[name])
        options[name] = f"{options[name][:-1]}, {text[1:]}" if is_merged else text
    names = [name if name.isidentifier() else "kernel" for name in (reference, kernel)]
    call = f"opsem.check({', '.join([*names, 'example=example', *map('='.join, options.items())])})"
    return "from opsem.differential import structures\n" * ("structures." in call) + call
