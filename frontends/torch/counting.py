"""A run of a reference that counts its work, and may leave out costly operations where only shapes are wanted."""

import math
import operator
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from opsem.differential.probing.probes import KEPT_AXES
from opsem.frontends.torch.rounding import Family, family_of, name_of
from opsem.frontends.torch.widening import Widening, mapped, name_of_dtype, tensors_in

WIDENS_INDICES = "a cast of narrow integers"
"""Among a run's work, if it has one."""
_MOST_STEPS = 200_000
"""A probe with more operations has met a loop that a size or a value has made far too long."""
_PRODUCTS_AN_ELEMENT, _SHARING = 64, 4
"""How many terms of a matrix product cost as much as an element.
About `_SHARING` operations cost as much as the generator reckons for one."""
_WORTH_SKIPPING = 1 << 23
"""The work of a quarter of a second. Loading PyTorch's rules for shapes takes several times as long, once."""
_COSTLY_OPERAND = 1 << 16
"""With fewer elements an operation is quicker than its rule for shapes."""


class Counting(Widening):  # type: ignore[no-untyped-call]
    """If it `may_skip`, a long run goes on with zeros for the results of costly operations."""

    def __init__(
        self, weights: Mapping[int, torch.Tensor], example: torch.dtype, spoils_orders: bool, may_skip: bool
    ) -> None:
        super().__init__(weights, example)
        self.work: Counter[str] = Counter()
        self.steps, self.functions = 0, Counter[Any]()
        self._spoils_orders, self._may_skip, self._done = spoils_orders, may_skip, 0.0
        self.has_skipped = False
        self.has_misfit = False
        """Whether an operation has since failed for its shapes. Any other error may be down to the zeros."""
        self.needs_values = False

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        if self.steps > _MOST_STEPS:
            raise RuntimeError("it takes too many steps")
        result, name = self._result(function, args, kwargs), name_of(function)
        self.steps += 1
        self.functions[function] += 1
        made, given = tensors_in([result]), tensors_in(args)
        if self.has_skipped and any(x.is_floating_point() for x in given) and "pool" not in name:
            self._stop_if(any(not (x.is_floating_point() or x.is_complex()) for x in made))  # `tolist` is no operation
        if made and not function.is_view:
            size = made[0].numel()
            if "attention" in name:
                size = math.prod(made[0].shape[:-1]) * given[1].shape[-2]
            elif family_of(function) is Family.PRODUCT:
                terms = math.prod(given[1].shape[1:]) if "convolution" in name else given[-2].shape[-1]
                self._count(f"terms of {name}", size * terms // (_PRODUCTS_AN_ELEMENT * _SHARING))
            self._count(f"{name} at rank {made[0].ndim}", size / _SHARING)
        if name in ("view", "_unsafe_view") and made[0].ndim < given[0].ndim:
            alike = map(operator.eq, made[0].shape[:0:-1], given[0].shape[::-1], strict=False)
            self.work[KEPT_AXES] += sum(takewhile(bool, alike))
        if name == "_to_copy" and given[0].itemsize < 4 and not made[0].is_floating_point():
            self.work[WIDENS_INDICES] += given[0].dtype is not torch.bool
        return (result[0], result[1] * 0) if self._spoils_orders and name in ("sort", "topk") else result

    def _count(self, kind: str, elements: Any) -> None:
        self.work[kind] += elements
        self._done += elements

    def _stop_if(self, needs_values: bool) -> None:
        if needs_values:
            self.needs_values = True  # even if the reference catches the error
            raise RuntimeError("it needs the values that were left out")

    def _result(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not self._may_skip or self._done < _WORTH_SKIPPING:
            return function(*args, **kwargs)
        reads_values = _reads_values(function, args)
        self._stop_if(reads_values and self.has_skipped)
        is_costly = any(x.is_floating_point() and x.numel() > _COSTLY_OPERAND for x in tensors_in(args))
        only_views = function.is_view or torch.Tag.inplace_view in function.tags
        if is_costly and not (only_views or reads_values or "out" in kwargs or _has_lax_rule(function, args)):
            with suppress(Exception):  # the real operation then says what is wrong, or has no rule
                blank = _on_meta(function, args, kwargs)
                result = args[0] if function.overloadpacket.__name__.endswith("_") else mapped(_zeros, blank)
                self.has_skipped = True
                return result
        try:
            return function(*args, **kwargs)
        except Exception:
            self.has_misfit = self.has_skipped and _is_misfit(function, args, kwargs)
            raise


def _is_misfit(function: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Between tensors. The numbers that a view is given may come from values."""
    if len(tensors_in(args)) < 2:
        return False
    try:
        _on_meta(function, args, kwargs)
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return False


def _has_lax_rule(function: Any, args: list[Any]) -> bool:
    """PyTorch's rules check neither indices nor the channels of a transposed convolution."""
    is_transposed = name_of(function) == "convolution" and args[6]
    return is_transposed or any(x.dtype is torch.int64 for x in tensors_in(args))


def _reads_values(function: Any, args: list[Any]) -> bool:
    """Whether it hands them to Python, or they decide its result's shape."""
    if name_of(function) == "index":  # only a mask does
        return any(x.itemsize == 1 for x in tensors_in(args[1:]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(function.tags)


def _on_meta(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result with no values."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    return function(*[mapped(moved, x) for x in args], **{name: mapped(moved, x) for name, x in kwargs.items()})


def _zeros(blank: Any) -> Any:
    """NumPy's take neither time nor memory until they are written to."""
    if not isinstance(blank, torch.Tensor):
        return blank
    flat = np.zeros(blank.untyped_storage().nbytes() // blank.itemsize, name_of_dtype(blank.dtype))
    return torch.from_numpy(flat).as_strided(blank.shape, blank.stride())
