"""The built-in operators and their gradients: `ops.tile`, `ops.tile_grad`."""

from opsem.names import catalogue, nearest
from opsem.spec import Operator

__all__ = list(catalogue())


def __getattr__(name: str) -> Operator:
    if name in catalogue():
        return catalogue()[name]
    raise AttributeError(f"there is no operator {name!r}{nearest(name, catalogue())}")


def __dir__() -> list[str]:
    return __all__
