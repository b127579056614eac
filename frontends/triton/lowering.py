"""From a `@triton.jit` function and its arguments to its IR, by Triton's own compiler and with no device.

These are the only calls into that compiler, whose interface is not stable. They are written for Triton 3.9.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

import triton
from triton._C.libtriton import ir as bindings
from triton._C.libtriton import passes
from triton.backends.compiler import GPUTarget
from triton.backends.driver import decompose_descriptor
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError
from triton.runtime.jit import compute_cache_key, create_function_from_signature

from opsem.frontends.triton import ir
from opsem.frontends.triton.findings import TooLong, Unsupported

TARGET = GPUTarget("cuda", 90, 32)
"""An H100, which has both float8 formats."""
_VERSION = "3.9"
_MOST_UNROLLED = 600
"""Turns of `tl.static_range`. Thousands take minutes to compile, for a GPU too."""


class Bound(NamedTuple):
    """The arguments of one launch."""

    arguments: dict[str, Any]
    types: list[Any]
    """Of each argument, as Triton names them: "*fp32", "i32", "constexpr", or a tuple of these."""
    options: dict[str, Any]

    def passed(self) -> Iterator[tuple[str, Any]]:
        """The name and value of each parameter of the IR's function."""
        for (name, value), kind in zip(self.arguments.items(), self.types, strict=True):
            yield from _flattened(name, value, kind)


def _flattened(name: str, value: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for k, (item, own) in enumerate(zip(value, kind, strict=True)):
            yield from _flattened(f"{name}[{k}]", item, own)
    elif kind.startswith("tensordesc"):
        yield from ((name, part) for part in decompose_descriptor(value))
    elif kind != "constexpr":
        yield name, value.base if isinstance(value, triton.TensorWrapper) else value


@cache
def _backend() -> Any:
    return make_backend(TARGET)


class Lowerer:
    """One `@triton.jit` function, with the IR of each set of types and constants that it has had."""

    def __init__(self, function: Any) -> None:
        self._bind: Callable[..., Any] = create_function_from_signature(function.signature, function.params, _backend())
        self._keys: dict[Any, str] = {}
        self._lowered: dict[str, ir.Op] = {}

    def bind(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Bound:
        """As at a real launch: an integer is int32 if it fits, and a constant if it is 1."""
        arguments, specialised, options = self._bind(*args, **keywords)
        return Bound(arguments, [kind for kind, _ in specialised], options)

    def lower(self, function: Any, bound: Bound) -> ir.Op:
        # Alignment, warps and stages change no value, so they cost no further compiling.
        specialised = [
            (kind, _constants(kind, value)) for kind, value in zip(bound.types, bound.arguments.values(), strict=True)
        ]
        is_debugged = bool(bound.options.get("debug", function.debug) or triton.knobs.runtime.debug)
        warps = bound.options.get("num_warps") or 1
        options = is_debugged, bool(warps & (warps - 1))  # Triton refuses a count of warps that is no power of two
        key = compute_cache_key(self._keys, [(kind, repr(value)) for kind, value in specialised], options)
        if key not in self._lowered:
            self._lowered[key] = ir.read(_generic_text(function, bound, is_debugged))
        return self._lowered[key]


def _constants(kind: Any, value: Any) -> Any:
    if isinstance(kind, tuple):
        return [_constants(own, item) for own, item in zip(kind, value, strict=True)]
    return getattr(value, "cache_key", value) if kind == "constexpr" else None


@contextlib.contextmanager
def _unrolling_limited(name: str) -> Iterator[None]:
    usual, turns = triton.language.static_range.__init__, 0

    def counted(loop: Any, *args: Any, **options: Any) -> None:
        nonlocal turns
        usual(loop, *args, **options)
        turns += len(range(loop.start.value, loop.end.value, loop.step.value))
        if turns > _MOST_UNROLLED:
            raise TooLong

    try:
        with mock.patch.object(triton.language.static_range, "__init__", counted):
            yield
    except CompilationError:  # the compiler wraps whatever is raised in it
        if turns > _MOST_UNROLLED:
            raise TooLong(f"{name} with more than {_MOST_UNROLLED} turns of tl.static_range") from None
        raise


def _generic_text(function: Any, bound: Bound, is_debugged: bool) -> str:
    if function.is_gluon():
        raise Unsupported(f"{function.__name__} is written in Gluon")
    backend = _backend()
    given = {**bound.options, "debug": is_debugged, "sanitize_overflow": False, "enable_fp_fusion": False}
    specialised = [(kind, None) for kind in bound.types]
    options, signature, constants, _ = function._pack_args(backend, given, bound.arguments, specialised, None)
    context = bindings.context()
    bindings.load_dialects(context)
    backend.load_dialects(context)
    with warnings.catch_warnings(action="ignore"), _unrolling_limited(function.__name__):
        source = ASTSource(function, signature, constants)
        module = source.make_ir(
            TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    manager = bindings.pass_manager(context)
    passes.common.add_inliner(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "opsem")
    # MLIR prints a module that is not valid in its generic form, and an attribute with no dialect makes it so.
    module.set_attr("generic", bindings.builder(context).get_unit_attr())
    return str(module.str())


_LOWERERS: WeakKeyDictionary[Any, Lowerer] = WeakKeyDictionary()


def lowerer_of(function: Any) -> Lowerer:
    if function not in _LOWERERS:
        if not triton.__version__.startswith(f"{_VERSION}."):
            raise Unsupported(f"Triton {triton.__version__} is installed, and without a GPU opsem needs {_VERSION}")
        _LOWERERS[function] = Lowerer(function)
    return _LOWERERS[function]
