"""The ways to misuse a definition, and the wording that messages share."""

import difflib
from collections.abc import Iterable


class SpecError(ValueError):
    """Concrete arguments that a definition does not accept."""


class TooLarge(SpecError):
    """A tensor that this machine cannot hold."""


class DefinitionError(TypeError):
    """A definition that is not a sentence of the term language."""


def not_installed(name: str | None, extra: str) -> str:
    return f'{name} is not installed: in opsem\'s folder, run pip install ".[{extra}]"'


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name, or nothing if no known one is near."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""
