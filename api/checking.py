"""Checks of kernels that are known by name: a library's own, or one that the command line was given."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

from opsem.differential import UsageError
from opsem.differential.checker import Checker
from opsem.differential.conventions import autograd
from opsem.differential.dtypes import dtype_named, is_float
from opsem.differential.running.isolation import Runner
from opsem.differential.settings import Settings, settings_from
from opsem.kernels.bindings import LIBRARIES as BOUND
from opsem.kernels.bindings import Narrowed
from opsem.loading import object_at
from opsem.reference import accepted_dtypes
from opsem.spec import Gradient, Operator
from opsem.spec.errors import not_installed
from opsem.spec.operators import catalogue

OWN = "opsem"
"""As a library, it means the kernels that `compile` makes."""
LIBRARIES = (*BOUND, OWN)
_UNFIT = "|^no arguments fit"
"""Options that are given for a whole library, such as a rank, cannot suit each of its operators."""


def _compiled(op: Operator) -> Callable[..., Any]:
    try:
        from opsem.compiling import compile
    except ImportError as error:
        raise UsageError(str(error)) from None
    return compile(op)


def _on_device(kernel: Callable[..., Any], device: str) -> Callable[..., Any]:
    try:
        from opsem.kernels.cuda.calling import ThroughDevice

        return ThroughDevice(kernel, device)
    except (ImportError, ValueError) as error:
        raise UsageError(f"device: {error}") from None


def bindings(library: str) -> ModuleType:
    try:
        return importlib.import_module(f"opsem.kernels.bindings.{library}")
    except ModuleNotFoundError as error:
        raise UsageError(not_installed(error.name, library)) from None


@dataclass
class Named:
    """A kernel that a worker process finds for itself, so that compiled code never has to be pickled."""

    opsem_target: str
    """`module:name`, `path/to/file.py:name`, or `library/operator` for a binding."""

    @cached_property
    def __wrapped__(self) -> Callable[..., Any]:
        library, _, name = self.opsem_target.partition("/")
        if library not in LIBRARIES or ":" in name:
            found = object_at(self.opsem_target)
        elif library == OWN and name in catalogue():
            found = _compiled(catalogue()[name])
        elif library == OWN or (found := bindings(library).KERNELS.get(name)) is None:
            raise UsageError(f"{library} has no kernel for {name}")
        kernel = found.kernel if isinstance(found, Narrowed) else found
        if not callable(kernel):
            raise UsageError(f"{self.opsem_target} is a {type(kernel).__name__}, not a function")
        return kernel

    @property
    def __name__(self) -> str:
        return self.opsem_target.rpartition(":")[2] if ":" in self.opsem_target else self.opsem_target.partition("/")[0]

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.__wrapped__(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self.opsem_target,)


def _loaded(target: str) -> Callable[..., Any]:
    return Named(target).__wrapped__


def library_checks(library: str, only: Sequence[Operator], options: Mapping[str, Any], runner: Runner) -> list[Checker]:
    """One for each operator that the library has, and each of the dtypes that the operator takes."""
    if library == OWN:
        return [each for op in only or catalogue().values() for each in _own_checks(op, bool(only), options, runner)]
    module = bindings(library)
    return [
        each
        for op in only or catalogue().values()
        for each in _checks(module, library, op, bool(only), options, runner)
    ]


def _checks(
    module: ModuleType, library: str, op: Operator, is_asked: bool, options: Mapping[str, Any], runner: Runner
) -> Iterator[Checker]:
    forward = op.of if isinstance(op, Gradient) else op
    bound = module.KERNELS.get(forward.name) if catalogue().get(forward.name) is forward else None
    if bound is None or (op is not forward and module.ARRAYS == "numpy"):
        if is_asked:
            raise UsageError(
                f"{library} has no kernel for {op.name}: name one, as in `opsem check {op.name} file.py:name`"
            )
        return
    kernel: Callable[..., Any] = Named(f"{library}/{forward.name}")
    kernel = kernel if op is forward else autograd(forward, kernel, Settings(library=module.ARRAYS))
    narrowed = bound if isinstance(bound, Narrowed) else Narrowed(bound, "")
    for checker in _by_dtype(op, kernel, is_asked, {**narrowed.options, **options, "library": module.ARRAYS}, runner):
        checker.report.gaps += [narrowed.reason] * bool(narrowed.reason)
        checker.declines = re.compile(module.UNSUPPORTED + _UNFIT * (not is_asked))
        yield checker


def _own_checks(op: Operator, is_asked: bool, options: Mapping[str, Any], runner: Runner) -> Iterator[Checker]:
    kernel = _compiled(op)
    kernel = Named(f"{OWN}/{op.name}") if catalogue().get(op.name) is op else kernel
    if options.get("device") not in (None, "cpu"):
        kernel = _on_device(kernel, options["device"])
    for checker in _by_dtype(op, kernel, is_asked, {**options, "library": "numpy", "device": None}, runner):
        checker.declines = re.compile("(?!)" + _UNFIT * (not is_asked))
        yield checker


def _by_dtype(
    op: Operator, kernel: Callable[..., Any], is_asked: bool, options: Mapping[str, Any], runner: Runner
) -> Iterator[Checker]:
    settings = settings_from({**options, "gradients": False})
    for name in settings.dtypes:
        dtype = dtype_named(name)
        if is_asked or (dtype in accepted_dtypes(op.trace()) and (is_float(dtype) or not isinstance(op, Gradient))):
            yield Checker(op, kernel, replace(settings, dtypes=[name]), runner)
