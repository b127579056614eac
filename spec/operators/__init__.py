"""The catalogue. Each file of this package is a family, and every operator in it is listed."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType

from opsem.spec.definitions import Definition
from opsem.spec.gradients import Operator


def defined_in[D: Definition](module: ModuleType, kind: type[D]) -> dict[str, D]:
    """The public definitions that a module makes itself, in order, by the names it gives them."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, kind) and value.function.__module__ == module.__name__ and name[0] != "_"
    }


def defined_under[D: Definition](package: str, kind: type[D]) -> dict[str, D]:
    """The same for every module of a package."""
    files = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = [importlib.import_module(file.name) for file in files]
    return {name: value for module in modules for name, value in defined_in(module, kind).items()}


@cache
def catalogue() -> dict[str, Operator]:
    """Every built-in operator and gradient, by name."""
    return defined_under(__name__, Operator)


def is_listed(definition: Definition) -> bool:
    """Whether it is in the catalogue, all of which the tests prove."""
    return catalogue().get(definition.name) is definition
