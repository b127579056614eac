"""Running PyTorch code in float64 on the CPU, while the code itself sees the dtypes that it was written for."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch._library.custom_ops import _maybe_get_opdef
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from opsem.differential.running.libraries import library_named
from opsem.frontends.torch.grouped import convolved, is_grouped
from opsem.reference.dtypes import Array

_MOST_PARTS = 4096
"""PyTorch gives each view of a `Wide` its own copy of the list of sizes. So many take 270 MB."""
_BLANK = {getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "empty_strided", "new_empty")}
VIEWS = {
    torch.ops.aten.select.int,
    torch.ops.aten.slice.Tensor,
    torch.ops.aten.unsqueeze.default,
    torch.ops.aten.view.default,
    torch.ops.aten.permute.default,
}
"""Most operations of a Python loop are these, and all else that is done for one would cost ten times as much."""


class Wide(torch.Tensor):
    """A float tensor of any dtype that holds float64. So `torch.finfo(x.dtype)` stays as it is."""

    wide: torch.Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, wide: torch.Tensor, dtype: torch.dtype) -> Any:
        made = torch.Tensor._make_wrapper_subclass(cls, wide.shape, wide.stride(), wide.storage_offset(), dtype=dtype)
        made.wide = wide
        return made

    def __init__(self, wide: torch.Tensor, dtype: torch.dtype) -> None:
        pass

    def tolist(self) -> Any:
        return self.wide.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.wide.to(self.dtype).numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside a run, as when a reference has kept one."""
        return Widening().__torch_dispatch__(function, types, args, kwargs)


def name_of_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def as_array(tensor: Any) -> Array:
    """In its own dtype."""
    array = library_named("torch").taken(tensor.detach().cpu())
    assert array is not None
    return array


def handed(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A copy, as an argument that the reference takes for one of this dtype."""
    if dtype.is_floating_point:
        return Wide(torch.asarray(np.array(array, np.float64, order="C")), dtype)
    return torch.asarray(np.array(array, order="C")).to(dtype)


def taken(tensor: torch.Tensor) -> Array:
    held = tensor.wide if isinstance(tensor, Wide) else tensor.double() if tensor.is_floating_point() else tensor
    return np.asarray(held.numpy(force=True))


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The arguments of an operation nest no deeper than a list."""
    return type(value)(map(change, value)) if type(value) in (list, tuple) else change(value)


def tensors_in(values: Any) -> list[torch.Tensor]:
    parts = [part for value in values for part in (value if isinstance(value, list | tuple) else [value])]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _promoted(floats: Sequence[torch.Tensor]) -> torch.dtype:
    """A tensor of rank 0 gives way to the others, and an 8-bit float to any."""
    dtypes = {x.dtype for x in floats if x.ndim} or {x.dtype for x in floats} or {torch.get_default_dtype()}
    return reduce(torch.promote_types, [each for each in dtypes if each.itemsize > 1] or [*dtypes][:1])


@cache
def _body(function: Any) -> Callable[..., Any] | None:
    """The Python of a custom operator, or the steps of one that autograd would have taken apart."""
    if custom := _maybe_get_opdef(function):
        return custom._init_fn
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    is_composite = function.namespace != "prim" and has(function.name(), "CompositeImplicitAutograd")
    return function.decompose if is_composite and not has(function.name(), "CPU") else None


@cache
def _is_opaque(function: Any) -> bool:
    """Whether it means something else in float64, or nothing."""
    is_random = torch.Tag.nondeterministic_seeded in function.tags and "attention" not in str(function)
    return is_random or function.namespace not in ("aten", "prims", "prim") or "_scaled_mm" in str(function)


class _StandIn:
    """It passes for an operation, but computes the result in its own way."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __hash__(self) -> int:
        return hash(self.function)

    def __eq__(self, other: object) -> bool:
        return bool(getattr(other, "function", other) is self.function)


class _Grouped(_StandIn):
    def __call__(self, *args: Any) -> Any:
        return convolved(*args)


class _InOwnDtypes(_StandIn):
    """An operation that takes and gives float64, but runs in the dtypes that it was called with."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        super().__init__(function)
        self._asked, self.dtypes = (list(args), kwargs), list[torch.dtype]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def narrowed(wide: Any, asked: Any) -> Any:
            return (
                wide.to(asked.dtype)
                if isinstance(wide, torch.Tensor)
                else asked
                if type(asked) is torch.dtype
                else wide
            )

        own = tree_map(narrowed, (list(args), kwargs), self._asked)
        result = self.function(*own[0], **own[1])
        for wide, narrow in zip(tree_leaves((args, kwargs)), tree_leaves(own), strict=True):
            if self.function._schema.is_mutable and isinstance(wide, torch.Tensor):
                wide.copy_(narrow)
        self.dtypes = [x.dtype for x in tensors_in([result]) if x.is_floating_point()]
        return mapped(lambda x: x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x, result)


class Widening(TorchDispatchMode):
    """`weights` has the float64 values of tensors that the reference holds, by their ids."""

    def __init__(self, weights: Mapping[int, torch.Tensor] | None = None, example: torch.dtype = torch.float32) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weights = weights or {}
        self.finest_cast = max(torch.finfo(example).eps, torch.finfo(torch.float32).eps)
        """A cast to a float with a greater epsilon is part of what the reference means, and so does round."""
        self.blank, self.has_blanks = 0, False
        """What `torch.empty` is filled with, and whether it has been called."""
        self.is_converting = False
        """Whether the operation at hand has floats of another dtype than its result's."""
        self._bit_casts: dict[int, tuple[torch.Tensor, torch.dtype, torch.Tensor, torch.dtype]] = {}
        """By storage: a copy that stands for a view in another dtype, and what it is a view of."""

    def turn_back(self) -> None:
        """What follows is the backward pass."""

    def returned(self, results: Sequence[torch.Tensor]) -> None:
        """The forward pass has given these."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this asks for costs more than a small operation

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Wide):
            return value.wide
        if isinstance(value, torch.Tensor):
            known = self.weights.get(id(value))
            return value.to("cpu", torch.float64 if value.is_floating_point() else None) if known is None else known
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten.split_with_sizes.default and len(args[1]) > _MOST_PARTS:
            raise RuntimeError(f"it splits a tensor into more than {_MOST_PARTS:,} parts")
        if body := _body(function):
            with self:
                return body(*args, **kwargs)
        if function in VIEWS and type(args[0]) is Wide:
            dtype = args[0].dtype
            return Wide(self.call(function, [args[0].wide, *args[1:]], kwargs, dtype), dtype)
        floats = [x for x in tensors_in((*args, *kwargs.values())) if x.is_floating_point()]
        named = [each for each in (*args, *kwargs.values()) if type(each) is torch.dtype and each.is_floating_point]
        written = kwargs.get("out", args[0] if function._schema.is_mutable else None)
        is_written = isinstance(written, torch.Tensor) and function.namespace == "aten"
        dtype = written.dtype if is_written else named[0] if named else _promoted(floats)
        self.is_converting = any(x.dtype != dtype for x in floats or [torch.empty(0)])
        wide_args = [mapped(self._widened, value) for value in args]
        wide_kwargs = {name: mapped(self._widened, value) for name, value in kwargs.items()}
        is_bit_cast = function is torch.ops.aten.view.dtype and bool(floats or named) and args[0].dtype != args[1]
        if is_bit_cast or _is_opaque(function):
            result = self.call(own := _InOwnDtypes(function, args, kwargs), wide_args, wide_kwargs, dtype)
            dtype = [*own.dtypes, dtype][0]
        elif is_grouped(function, wide_args):
            result = self.call(_Grouped(function), wide_args, wide_kwargs, dtype)
        else:
            with _defaulting_to_float64(not floats):
                result = self.call(function, wide_args, wide_kwargs, dtype)
        if function.overloadpacket in _BLANK:
            result.fill_(self.blank)
            self.has_blanks |= bool(result.numel())
        elif is_bit_cast:
            self._bit_casts[result.untyped_storage().data_ptr()] = result, args[1], wide_args[0], args[0].dtype
        elif self.rounds_to(dtype) and self.is_converting:
            round_to(result, dtype)
        if torch.Tag.inplace_view in function.tags and isinstance(written, Wide):
            return return_and_correct_aliasing(function, args, kwargs, written)  # type: ignore[no-untyped-call]
        if not is_written:
            return mapped(
                lambda x: Wide(x, dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, result
            )
        if self._bit_casts and (cast := self._bit_casts.get(self._widened(written).untyped_storage().data_ptr())):
            view, view_dtype, source, source_dtype = cast
            source.copy_(view.to(view_dtype).view(source_dtype))
        return written

    def rounds_to(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and torch.finfo(dtype).eps > self.finest_cast

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        """One operation in float64. `dtype` is the one that the reference asks for."""
        return function(*args, **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Without the fused layers that only some dtypes have."""
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        had_onednn, cuda = torch.backends.mkldnn.enabled, torch.Tensor.cuda
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            torch.Tensor.cuda = lambda x, *_, **__: x  # type: ignore[method-assign]
            with warnings.catch_warnings(action="ignore"), self:
                yield
        finally:
            torch.Tensor.cuda = cuda  # type: ignore[method-assign]
            torch.backends.mha.set_fastpath_enabled(was_fast)
            torch.backends.mkldnn.enabled = had_onednn


def round_to(result: Any, dtype: torch.dtype) -> None:
    """Past an 8-bit float's range, conversions differ, so such a value is left for the judge."""
    if isinstance(result, torch.Tensor) and result.is_floating_point():
        is_beyond = (result.abs() > torch.finfo(dtype).max) & (dtype.itemsize == 1)
        result.copy_(torch.where(is_beyond, result, result.to(dtype).double()))


@contextmanager
def _defaulting_to_float64(is_needed: bool) -> Iterator[None]:
    """For an operation that makes floats from none."""
    usual = torch.get_default_dtype()
    if is_needed:
        torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        if is_needed:
            torch.set_default_dtype(usual)
