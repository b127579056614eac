"""A reference as a graph of the ATen operations that have rules, by PyTorch's export and decompositions."""

import inspect
import logging
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from functools import cache
from io import StringIO
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decomposition_table
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from torch.fx.traceback import annotate, preserve_node_meta

from opsem.frontends.torch.rules import rule_for
from opsem.spec import DefinitionError

_CPU = torch.device("cpu")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (_TORCH, os.path.dirname(os.__file__) + os.sep + "contextlib.py")


class Wrapped(torch.nn.Module):
    """Any callable as a module of its tensors, in which each operation notes the line that called for it."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        super().__init__()
        self.owner = owner_of(function)
        codes = [each for each in (function, *[m.forward for m in self.owner.modules()]) if hasattr(each, "__code__")]
        self.homes = [each.__globals__ for each in codes if is_users(each.__code__.co_filename)]
        self.run: Callable[..., Any] = lambda *given: function(*given)
        self.others = {k: value for k, value in enumerate(arguments) if not isinstance(value, torch.Tensor)}

    def forward(self, *tensors: Any) -> Any:
        rest = iter(tensors)
        count = len(tensors) + len(self.others)
        with _Lines() if torch.compiler.is_exporting() else nullcontext():
            return self.run(*[self.others[k] if k in self.others else next(rest) for k in range(count)])


def owner_of(function: Any) -> torch.nn.Module:
    """A module that has all those of the function."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.ModuleDict(_modules_in(function))


def _modules_in(function: Any) -> dict[str, torch.nn.Module]:
    """Those that a function closes over."""
    seen = inspect.getclosurevars(function)[:2] if inspect.isfunction(function) else ()
    found = {name: value for scope in seen for name, value in scope.items() if isinstance(value, torch.nn.Module)}
    return {name + "_" * hasattr(torch.nn.ModuleDict, name): module for name, module in found.items()}


class _Lines(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with preserve_node_meta(), annotate({"line": _users_line(traceback.walk_stack(sys._getframe(1)))}):
            if function is torch.Tensor.cuda:  # all is traced on the CPU
                return args[0]
            args = [
                _CPU if function is torch.Tensor.to and isinstance(each, str | torch.device) else each for each in args
            ]
            kwargs = {name: _CPU if name == "device" else value for name, value in (kwargs or {}).items()}
            if function is torch.nn.functional.max_pool1d:  # without its indices, export would fix the length
                return torch.nn.functional.max_pool1d_with_indices(*args, **kwargs)[0]
            return function(*args, **kwargs)


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and os.path.dirname(file) != os.path.dirname(__file__)


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost one, with its text."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code is Wrapped.forward.__code__:
            break
        if is_users(file):
            text = traceback.FrameSummary(file, line, "").line
            return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}" + f": {text}" * bool(text)
    return ""


def refusal(name: str, reason: str, line: str) -> DefinitionError:
    return DefinitionError(f"{name} cannot be imported: {reason}" + f"\n  at {line}" * bool(line))


def failure(name: str, what: str, error: Exception) -> DefinitionError:
    """An error from inside the reference, at the user's own line."""
    cause = f"{what}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
    if "DataDependent" in type(error).__name__:
        cause = "Python branches on a tensor's values, or takes a size from them; torch.where can choose instead"
    return refusal(name, cause, _users_line(reversed([*traceback.walk_tb(error.__traceback__)])))


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Those that export uses, and PyTorch's others for what they leave."""
    others = {op: each for op, each in decomposition_table.items() if isinstance(op, torch._ops.OpOverload)}
    table: dict[Any, Callable[..., Any]] = {
        op: each for op, each in others.items() if not op._schema.is_mutable and not is_random(op)
    }
    del table[torch.ops.aten.polar.default]  # export fails on it, and so would not say that it is complex
    table |= torch.export.default_decompositions().materialize()
    return {op: each for op, each in table.items() if not rule_for(op)}


@contextmanager
def quietly() -> Iterator[None]:
    """Export prints half a graph before it raises."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _sqrt(number: Any, plain: Callable[[Any], float] = math.sqrt) -> Any:
    return number.__sym_sqrt__() if hasattr(number, "__sym_sqrt__") else plain(number)


def _len(sized: Any) -> Any:
    return sized.size(0) if isinstance(sized, torch.Tensor) else len(sized)


@contextmanager
def _symbolically(module: Wrapped) -> Iterator[None]:
    """Python's own `len(x)` and `math.sqrt(n)` would fix a size at the example's, and NumPy's root would raise."""
    with ExitStack() as stack:
        for home in module.homes:
            for name in [name for name, value in home.items() if value is math.sqrt]:
                stack.callback(home.update, {name: home[name]})
                home[name] = _sqrt
            if "len" not in home:
                stack.callback(home.pop, "len")
                home["len"] = _len
        stack.enter_context(patch("math.sqrt", _sqrt))
        stack.enter_context(patch.object(torch.SymInt, "sqrt", _sqrt, create=True))
        yield


def exported(name: str, module: Wrapped, tensors: Sequence[Any], axes: int = sys.maxsize) -> ExportedProgram:
    """Every size is a symbol, unless it is 1. If export cannot do that, only those of the first axes are."""
    sizes = tuple({k: Dim.AUTO for k, size in enumerate(x.shape[:axes]) if size > 1} for x in tensors)
    try:
        with quietly(), _symbolically(module):
            program = torch.export.export(module, tuple(tensors), dynamic_shapes=(sizes,), strict=False)
            decomposed: ExportedProgram = program.run_decompositions(dict(decompositions()))
    except Exception as error:
        if axes > 1 and "DataDependent" not in type(error).__name__:
            return exported(name, module, tensors, 1)
        raise failure(name, "PyTorch cannot export it", error) from error
    return decomposed


def line_of(node: Node) -> str:
    return str(node.meta.get("custom", {}).get("line", ""))


def name_of(node: Node) -> str:
    """The operation, and what the user called if it is part of that."""
    own = str(node.target).split(".")[1] if "." in str(node.target) else getattr(node.target, "__name__", "")
    called = node.meta.get("torch_fn", ("", own))[1].rpartition(".")[2]
    return own if called.strip("_") in own else f"{own} (in {called})"
