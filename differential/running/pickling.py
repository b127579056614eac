"""Sending a kernel to another process, with any definitions that it uses."""

import importlib
import inspect
import io
import sys
from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations
from collections.abc import Callable
from typing import Any, TypeAliasType

import cloudpickle

from opsem.differential.operators import ImportedOperator
from opsem.spec import Definition, Gradient, Operator, sorts
from opsem.spec.operators import catalogue
from opsem.spec.sorts import Sort
from opsem.spec.terms import Term, make


def _built_in(name: str) -> Operator:
    return catalogue()[name]


def _sort(name: str, *parts: Sort) -> Sort:
    if not parts:
        return {sort.name: sort for sort in (sorts.BOOL, sorts.INT, sorts.REAL)}[name]
    makers: dict[str, Callable[..., Sort]] = {"function": sorts.function_of, "sequence": sorts.seq_of}
    return makers.get(name, sorts.tensor_of)(*parts)


def _jit(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return importlib.import_module("triton").jit(function, **options)


_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        """Terms compare by identity, so a definition that a kernel uses is made again from its function."""
        triton = sys.modules.get("triton.runtime.jit")
        is_triton = triton and isinstance(thing, triton.KernelInterface) and inspect.isfunction(thing.fn)
        if is_triton and not thing.fn.__module__.startswith("triton."):  # it holds locks, and what it has compiled
            given = getattr(thing, "kwargs", vars(thing))
            return _jit, (thing.fn, {name: given[name] for name in _JIT_OPTIONS if given.get(name)})
        if inspect.isfunction(thing) and thing.__annotate__:
            return self._annotated(thing)
        if isinstance(thing, ForwardRef):  # it holds all the globals of its module
            return ForwardRef, (thing.__forward_arg__,)
        if isinstance(thing, TypeAliasType) and thing.__module__ == "__main__":  # the other process has another
            return TypeAliasType, (thing.__name__, call_evaluate_function(thing.evaluate_value, Format.FORWARDREF))
        if isinstance(thing, Sort):
            return _sort, (thing.name, *thing.parts)
        if isinstance(thing, Term):
            return make, (thing.kind, thing.sort, thing.args, thing.payload)
        if not isinstance(thing, Definition) or isinstance(thing, ImportedOperator):
            return super().reducer_override(thing)
        if thing in catalogue().values():
            return _built_in, (thing.name,)
        if isinstance(thing, Gradient):
            return type(thing), (thing.of,) if thing.function is thing.of.function else (thing.of, thing.function)
        return type(thing), (thing.function, thing.opaque)

    def _annotated(self, function: Any) -> Any:
        """cloudpickle evaluates annotations, which may use names that are imported only for a type checker."""
        try:
            return super().reducer_override(function)
        except NameError:
            annotate, function.__annotations__ = function.__annotate__, get_annotations(function, format=Format.STRING)
            reduced = super().reducer_override(function)
            function.__annotate__ = annotate
            return reduced


def pickled(thing: Any) -> bytes:
    Pickler(stream := io.BytesIO()).dump(thing)
    return stream.getvalue()
