"""Kernels that are known by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any


class NamedKernel(ABC):
    """A kernel that a worker process finds for itself, so that compiled code never has to be pickled."""

    def __init__(self, target: str) -> None:
        self.target = target
        """As the command line takes it."""

    @abstractmethod
    def load(self) -> Callable[..., Any]: ...

    @cached_property
    def function(self) -> Callable[..., Any]:
        return self.load()

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.function(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (type(self), self.target)


@cache
def _named(kind: type[NamedKernel], target: str) -> NamedKernel:
    """A worker loads each kernel once, and before its first call."""
    kernel = kind(target)
    kernel.function  # noqa: B018
    return kernel
