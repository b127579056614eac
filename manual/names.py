"""The built-in definitions, by the names that users type."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from opsem.spec import Claim, Definition
from opsem.spec.display.typesetting import shown_name
from opsem.spec.errors import did_you_mean
from opsem.spec.operators import catalogue as catalogue
from opsem.spec.operators import defined_in

# bendtorch's names for what has another name here.
_ALIASES = {
    "sum_axis_bwd": "sum_axis_grad",
    "mean_axis_bwd": "mean_axis_grad",
    "Ax": "strided",
    "IMap": "strided",
    "Sum": "tree",
}


@cache
def _theory_by_module() -> dict[str, Definition]:
    package = "opsem.spec.theory"
    return {
        f"{file.name}.{name}": found
        for file in pkgutil.iter_modules(importlib.import_module(package).__path__)
        for name, found in defined_in(importlib.import_module(f"{package}.{file.name}"), Definition).items()
    }


@cache
def theory() -> dict[str, Definition]:
    """What operators are built from. One whose name is taken has its module in front, as in `shapes.pad`."""
    return {shown_name(found): found for found in _theory_by_module().values()}


def theorems() -> Mapping[str, Claim]:
    from opsem.proofs import library

    return library()


def built_in(name: str) -> Definition:
    """Raises LookupError, with the nearest name."""
    name = _ALIASES.get(name, name).removeprefix("opsem.").removeprefix("ops.")
    # The theorems come last, since they load the prover.
    for table in (catalogue, theory, _theory_by_module, theorems):
        if name in table():
            return table()[name]
    known = [*catalogue(), *theory(), *theorems()]
    hint = did_you_mean(name, known) or ": `opsem list` has the built-in ones, and one of yours is file.py:name"
    raise LookupError(f"there is no operator, definition or theorem {name!r}{hint}")
