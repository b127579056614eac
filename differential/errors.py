"""The error for a check that was asked for wrongly."""

from collections.abc import Iterable, Sequence

from opsem.spec import Operator


class UsageError(ValueError):
    """A check that cannot be run as it was asked for."""


def known_names(op: Operator, option: str, names: Iterable[str], more: Sequence[str] = ()) -> None:
    known = [*[parameter.name for parameter in op.parameters], *more]
    for name in names:
        if name not in known:
            raise UsageError(f"{option}: {op.name} has no parameter {name!r}; it takes {', '.join(known)}")
