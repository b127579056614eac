"""`opsem.compile`, which sends each call to the back end that its arrays need."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

from opsem.spec import Operator, SpecError
from opsem.spec.errors import not_installed

if find_spec("numba") is None:
    raise ImportError(not_installed("numba", "compile"))

from opsem.compiler.cpu import calling
from opsem.compiler.cpu.threads import set_threads
from opsem.compiler.cuda import is_on_gpu

__all__ = ["Kernel", "compile", "set_threads"]


class Kernel(partial[Any]):
    """It is a `partial` because that adds least to a call."""

    op: Operator
    why_not: Callable[..., str | None]
    """Why a call with these arguments is left to `evaluate`, or None if it runs as compiled loops."""
    __name__: str

    def __repr__(self) -> str:
        return f"<compiled {self.op.name}>"

    def __reduce__(self) -> Any:
        from opsem.spec.operators import catalogue

        return (_listed, (self.op.name,)) if catalogue().get(self.op.name) is self.op else (compile, (self.op,))


class _Caller(calling.Caller):
    """A call goes where its arrays are. One on NumPy's arrays only comes through here the first time."""

    @cached_property
    def _on_gpu(self) -> Any:
        from opsem.compiler.cuda.calling import Caller

        return Caller(self.op)

    def converting(self, args: tuple[Any, ...], options: dict[str, Any], out: Any) -> Any:
        if is_on_gpu([args, *options.values(), out]):
            return self._on_gpu.call(args, options, out)
        return super().converting(args, options, out)

    def why_not(self, /, *args: Any, **options: Any) -> str | None:
        ask: Callable[..., str | None] = (
            self._on_gpu.why_not if is_on_gpu([args, *options.values()]) else super().why_not
        )
        return ask(*args, **options)


def _listed(name: str) -> Kernel:
    from opsem.spec.operators import catalogue

    return compile(catalogue()[name])


def compile(op: Operator) -> Kernel:
    """A fast kernel for an operator or a gradient, with the arguments, results and errors of `evaluate`.

    It also takes `out=`. Its code is made at the first call with some ranks and dtypes.
    """
    if not isinstance(op, Operator):
        raise SpecError(f"compile takes an operator or a gradient, such as ops.tile, not {op!r:.60}")
    return _kernel(op)


@cache
def _kernel(op: Operator) -> Kernel:
    caller = _Caller(op)
    kernel = Kernel(caller.call)
    kernel.op, kernel.why_not, kernel.__name__, kernel.__doc__ = op, caller.why_not, op.name, op.doc
    return kernel
