"""The error for a check that was asked for wrongly."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from opsem.spec import Operator, SpecError
from opsem.spec.errors import TooLarge


class UsageError(ValueError):
    """A check that cannot be run as it was asked for."""


class Unloadable(UsageError):
    """A kernel whose own code fails before it can be called."""


class Refused(SpecError):
    """Arguments that a reference does not take."""


def known_names(op: Operator, option: str, names: Iterable[str], more: Sequence[str] = ()) -> None:
    known = [*[parameter.name for parameter in op.parameters], *more]
    for name in names:
        if name not in known:
            raise UsageError(f"{option}: {op.name} has no parameter {name!r}; it takes {', '.join(known)}")


@contextmanager
def generated_cases() -> Iterator[None]:
    """Round work on them. They are meant to provoke warnings, and being valid, no error of the reference."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    except TooLarge as error:
        raise UsageError(f"{error}\nThe expected result cannot be computed here: choose smaller shapes.") from None
    except SpecError as error:
        raise UsageError(f"{error}\nThe fault is in the definition, not the kernel: run `opsem prove`.") from None
