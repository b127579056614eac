"""The built-in operators and their gradients: `ops.tile`, `ops.tile_grad`."""

import difflib

from opsem.spec import Operator
from opsem.spec.operators import catalogue

__all__ = list(catalogue())


def __getattr__(name: str) -> Operator:
    if name in catalogue():
        return catalogue()[name]
    nearest = difflib.get_close_matches(name, catalogue(), n=1)
    raise AttributeError(f"there is no operator {name!r}" + (f"; did you mean {nearest[0]}?" if nearest else ""))


def __dir__() -> list[str]:
    return __all__
