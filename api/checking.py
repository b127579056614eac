"""`opsem.check`, and checks of kernels that are known by name: a library's own, or one from the command line."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from opsem import differential
from opsem.differential import Report, UsageError, bindings
from opsem.differential.checker import Checker
from opsem.differential.conventions import Convention, autograd
from opsem.differential.dtypes import dtype_named, is_float
from opsem.differential.errors import Unloadable
from opsem.differential.generating.schedule import schedules
from opsem.differential.operators import for_checks, forward_of
from opsem.differential.running.isolation import Runner
from opsem.differential.running.named import NamedKernel
from opsem.differential.settings import DTYPES, Settings, settings_from
from opsem.frontends.torch import from_example
from opsem.loading import LoadError, object_at
from opsem.reference.dtypes import accepted_dtypes
from opsem.spec import Gradient, Operator
from opsem.spec.operators import catalogue

OWN = "opsem"
"""As a library, it means the kernels that `compile` makes."""
LIBRARIES = (*bindings.LIBRARIES, OWN)
_UNFIT = "^no arguments fit"
"""Options that are given for a whole library, such as a rank, cannot suit each of its operators."""


def check(op: Any, kernel: Callable[..., Any], *args: Any, example: Any = None, **options: Any) -> Report:
    """Test a kernel against a PyTorch function or module and an example of its arguments, or against an operator.

        check(reference, kernel, example=(x, weight))
        check(ops.softmax, kernel, dtypes=["float32"], library="numpy", effort="standard", seed=0)

    Raises AssertionError, with the whole report, unless the kernel passes. With `raise_exception=False` the report
    is returned instead. The options are in docs/check-options.md:

    how it is called:  device, precision, dtype_of, out, inplace, overwrites, gradients, no_grad, build
    what it is for:    ranks, sizes, fixed, vary, layouts, index_dtypes, min_size, max_size, finite, requires,
                       shapes, keep_equal, also
    how it is run:     validation, isolate, timeout, seconds, max_failures, save
    """
    __tracebackhide__ = True
    if example is not None:
        if isinstance(op, Operator):
            raise UsageError(f"example: it goes with a PyTorch function or module, and {op.name} is an operator")
        op = from_example(op, example, options, kernel)
        options.pop("also", None)
    return differential.check(op, kernel, *args, **options)


def _compiled(op: Operator) -> Callable[..., Any]:
    try:
        from opsem.compiling import compile
    except ImportError as error:
        raise UsageError(str(error)) from None
    return compile(op)


def _on_device(kernel: Callable[..., Any], device: str) -> Callable[..., Any]:
    try:
        from opsem.compiler.cuda.round_trip import ThroughDevice

        return ThroughDevice(kernel, device)
    except (ImportError, ValueError) as error:
        raise UsageError(f"device: {error}") from None


class Named(NamedKernel):
    """Its target is `module:name`, `path/to/file.py:name`, or `library/operator` for a binding."""

    def load(self) -> Callable[..., Any]:
        library, _, name = self.target.partition("/")
        if library not in LIBRARIES or ":" in name:
            try:
                found = object_at(self.target)
            except LoadError as error:
                raise Unloadable(str(error)) from None
        elif library == OWN and name in catalogue():
            found = _compiled(catalogue()[name])
        elif name in bindings.own_kernels(library):
            found = bindings.function_for(name, library)
        else:
            raise UsageError(f"{library} has no kernel for {name}")
        if not callable(found):
            raise Unloadable(f"{self.target} is a {type(found).__name__}, not a function")
        return cast(Callable[..., Any], found)

    @property
    def __name__(self) -> str:
        return self.target.rpartition(":")[2] if ":" in self.target else self.target.partition("/")[0]


class _Binding(NamedTuple):
    kernel: Callable[..., Any]
    options: Mapping[str, Any]
    unsupported: Sequence[str] = ()
    gap: str = ""


def _taken(op: Operator, dtypes: Sequence[str]) -> list[str]:
    takes, needs_floats = accepted_dtypes(op.trace()), isinstance(op, Gradient)
    return [name for name in dtypes if (dtype := dtype_named(name)) in takes and (is_float(dtype) or not needs_floats)]


def settings_for(op: Operator, options: Mapping[str, Any]) -> Settings:
    """Asking for every dtype means every one that the operator takes."""
    return settings_from({**options, "dtypes": _taken(op, DTYPES)} if options.get("dtypes") == DTYPES else options, op)


def kernel_checks(
    op: Operator, kernel: Callable[..., Any], options: Mapping[str, Any], runner: Runner
) -> list[Checker]:
    """One for each dtype, and they share the time budget. A dtype that will not do is refused before any is run."""
    settings = settings_for(op, options)
    dtypes = [*dict(schedules(for_checks(op), settings, settings.dtypes))]
    share = {"seconds": settings.seconds / len(dtypes)} if settings.seconds else {}
    return [Checker(op, kernel, settings_from({**options, **share, "dtypes": [name]}, op), runner) for name in dtypes]


def library_checks(library: str, only: Sequence[Operator], options: Mapping[str, Any], runner: Runner) -> list[Checker]:
    """One for each operator that the library has, and each of the dtypes that the operator takes."""
    checkers = []
    for op in only or catalogue().values():
        binding = _own_binding(op, options) if library == OWN else _binding(library, op, options)
        if binding is None and only:
            hint = f"name one, as in `opsem check {op.name} file.py:name`"
            raise UsageError(f"{library} has no kernel for {op.name}: {hint}")
        if binding is None:
            continue
        settings = settings_for(op, {**binding.options, "gradients": False})
        unsupported = binding.unsupported if only else [*binding.unsupported, _UNFIT]
        for name in settings.dtypes if only else _taken(op, settings.dtypes):
            checkers.append(Checker(op, binding.kernel, replace(settings, dtypes=[name]), runner, unsupported))
            checkers[-1].report.gaps += filter(None, [binding.gap])
    return checkers


def _binding(library: str, op: Operator, options: Mapping[str, Any]) -> _Binding | None:
    bindings.imported(library)  # one that is not installed is refused before any check
    arrays, forward = bindings.LIBRARIES[library].arrays, forward_of(op)
    bound = bindings.own_kernels(library).get(forward.name) if catalogue().get(forward.name) is forward else None
    if bound is None or (op is not forward and arrays == "numpy"):
        return None
    kernel: Callable[..., Any] = Named(f"{library}/{forward.name}")
    kernel = kernel if op is forward else autograd(forward, kernel, Convention(library=arrays))
    options = {**bound.options, **options, "library": arrays}
    return _Binding(kernel, options, [bindings.LIBRARIES[library].unsupported], bound.narrowing)


def _own_binding(op: Operator, options: Mapping[str, Any]) -> _Binding:
    kernel = _compiled(op)
    kernel = Named(f"{OWN}/{op.name}") if catalogue().get(op.name) is op else kernel
    if options.get("device") not in (None, "cpu"):
        kernel = _on_device(kernel, options["device"])
    return _Binding(kernel, {**options, "library": "numpy", "device": None})
