"""The built-in operators and their gradients: `ops.tile`, `ops.tile_grad`."""

from opsem.spec import Operator
from opsem.spec.errors import did_you_mean
from opsem.spec.operators import catalogue

__all__ = list(catalogue())


def __getattr__(name: str) -> Operator:
    if name in catalogue():
        return catalogue()[name]
    raise AttributeError(f"there is no operator {name!r}{did_you_mean(name, catalogue())}")


def __dir__() -> list[str]:
    return __all__
