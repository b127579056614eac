"""Calling a launcher of Triton kernels where there is no GPU: once for each way in which the call might go on one."""

import contextlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from opsem.differential.running.outcomes import Outcome

type Call = Callable[[Callable[[Callable[[], Any]], Any]], Outcome]
"""Makes one call on fresh arguments. It is given a function that runs the kernel, and can watch it."""

_EMULATOR = "opsem.frontends.triton.checking:outcomes"
"""By name, as the front end is built on this package and takes long to import."""
_MOST_TRIES = 8
"""A kernel that has launched nothing in so many emulated calls is then emulated only if it does launch."""


def _has_kernels() -> bool:
    """Whether anybody but Triton and PyTorch has defined one. Under TRITON_INTERPRET=1 none is listed."""
    names = getattr(sys.modules.get("triton.runtime.jit"), "_triton_jit_function_registry", ())
    return any(not name.startswith(("triton.", "torch.")) for name in names)


def first_wrap(harness: Any, request: Any) -> str | None:
    return pkgutil.resolve_name("opsem.frontends.triton.wraps:first_wrap")(harness, request)  # type: ignore[no-any-return]


class TritonCalls:
    """A kernel is called plainly until it shows that it wants a GPU."""

    def __init__(self) -> None:
        self._is_emulated = self._has_launched = self._has_asked = self._has_worked = False
        self._tries = 0

    def __call__(self, call: Call) -> Outcome:
        if self._is_emulated:
            return pkgutil.resolve_name(_EMULATOR)(call)  # type: ignore[no-any-return]
        self._has_asked = False
        with self._watching() if _has_kernels() else contextlib.nullcontext():
            plain = call(operator.call)
        self._has_worked |= plain.flaw is None
        might_launch = (self._has_asked or not self._has_worked) and self._tries < _MOST_TRIES
        if not (self._has_launched or (might_launch and _has_kernels())):
            return plain
        emulated: Outcome = pkgutil.resolve_name(_EMULATOR)(call)
        self._is_emulated = bool(emulated.emulated and emulated.emulated.kernels)
        # It may get further and still run no kernel: the tensors are empty, or the kernel does not compile for them.
        has_helped = plain.flaw is not None and (emulated.flaw is None or emulated.flaw.message != plain.flaw.message)
        self._tries += not has_helped
        return emulated if self._is_emulated or self._has_launched or has_helped else plain

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """For a launch, and for a launcher that would do without its kernels on the CPU."""

        def launch(*_: Any, **__: Any) -> None:
            self._has_launched = True
            raise RuntimeError("there is no GPU")

        def is_cuda(tensor: Any) -> bool:
            self._has_asked |= not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
            return False

        with (
            mock.patch.object(sys.modules["triton.runtime.jit"].JITFunction, "run", launch),
            mock.patch.object(sys.modules["torch"].Tensor, "is_cuda", property(is_cuda)),
        ):
            yield
