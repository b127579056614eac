"""Calling a kernel once, and watching what it does to memory."""

import math
import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opsem.differential.cases import OUT, Flaw
from opsem.differential.dtypes import DType, Shape
from opsem.differential.errors import UsageError
from opsem.differential.generating.fills import OVERLAPPING
from opsem.differential.running.blame import described, is_refusal
from opsem.differential.running.layouts import Placed, corner_of, poison
from opsem.differential.running.libraries import Library, collected, flattened, library_named
from opsem.differential.running.memory import OUT_OF_MEMORY, within_free_memory
from opsem.differential.running.outcomes import Outcome
from opsem.differential.running.variants import TritonCalls

_AROUND_RESULT = 0x3C
"""An ordinary number in every float format, so that adding to a guard cell changes it."""
_LONG_AXIS = 1 << 14
"""A right kernel that keeps a square of such an axis, as of attention's scores, may not have the memory for it."""


class Slot(NamedTuple):
    """What one tensor of the result is to be."""

    shape: Shape
    dtype: DType


class Request(NamedTuple):
    arguments: Mapping[str, Any]
    layouts: Mapping[str, str]
    results: Any
    """A Slot, or a tuple or list of them, as the operator's results are."""


@dataclass
class Harness:
    kernel: Callable[..., Any]
    keywords: frozenset[str] = frozenset()
    """The arguments that are passed by name."""
    indices: frozenset[str] = frozenset()
    library: str = "numpy"
    device: str | None = None
    out: bool = False
    inplace: Sequence[str | None] = ()
    overwrites: Sequence[str] = ()
    is_gradient: bool = False
    """Whether None may stand for a gradient that is not asked for."""
    _last: list[tuple[Any, bytes]] = field(default_factory=list)
    """Small results of the call before, with the bytes that they held."""
    _triton: TritonCalls = field(default_factory=TritonCalls)

    def prepare(self) -> None:
        """In the process that is to call the kernel."""
        library = library_named(self.library, self.device)
        if not library.is_alive():
            raise UsageError("an earlier error has cost this process its device: pass isolate=True, or start anew")
        library.prepare()

    def __call__(self, request: Request) -> Outcome:
        if library_named(self.library, self.device).emulates_triton:
            return self._triton(partial(self._call, request))
        return self._call(request, operator.call)

    def _call(self, request: Request, run: Callable[[Callable[[], Any]], Any]) -> Outcome:
        library = library_named(self.library, self.device)
        placed: list[tuple[str, Placed]] = []
        wanted = {**request.arguments, OUT: request.results} if self.out else request.arguments
        laid_out = {name: self._placed(name, value, request.layouts, placed) for name, value in wanted.items()}
        with library.calling([each for _, each in placed]):
            handed = {each: library.handed(each) for _, each in placed}
            given = {name: _swapped(value, handed) for name, value in laid_out.items()}
            for name in [name for name, layout in request.layouts.items() if layout == OVERLAPPING]:
                view = corner_of(given[[*filter(None, self.inplace), *self.overwrites][0]], given[name].shape)
                given[name] = view if view is not None and bool((view == given[name]).all()) else given[name]
            lists = {name: [*map(id, value)] for name, value in given.items() if type(value) is list}
            args = [value for name, value in given.items() if name not in self.keywords and name != OUT]
            options = {name.rstrip("="): v for name, v in given.items() if name in self.keywords or name == OUT}
            for slot in dict.fromkeys(slots_in(request.results)[:4]):
                library.dirty(math.prod(slot.shape) * slot.dtype.itemsize, poison(slot.dtype))
            is_long = any(size >= _LONG_AXIS for _, each in placed for size in each.shape)
            began = time.perf_counter()
            try:
                with within_free_memory() if is_long and self.device in (None, "cpu") else nullcontext():
                    returned = run(partial(self.kernel, *args, **options))
                returned = given[OUT] if self.out else self._results(returned, given, request.results)
                results = _taken(library, returned)  # a library that runs ahead reports its errors here
                seconds = time.perf_counter() - began
                for each, tensor in handed.items():
                    library.copy_back(each, tensor)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if library.is_alive():
                    message = described(error)
                    is_too_large = is_long and bool(OUT_OF_MEMORY.search(message))
                    flaw: Flaw | None = Flaw("exception", message, is_refusal=is_too_large or is_refusal(error))
                    return Outcome(flaw=flaw, seconds=time.perf_counter() - began)
                return Outcome(flaw=Flaw("crash", f"the device was lost to {described(error)}"), is_fatal=True)
        changed = [name for name, items in lists.items() if [*map(id, given[name])] != items]
        changed += [name for name, each in placed if handed[each].shape != each.shape]
        flaw = self._changed(changed) or self._damage(placed) or self._overwritten(library, returned, results)
        return Outcome(results, flaw, seconds)

    def _placed(self, name: str, value: Any, layouts: Mapping[str, str], placed: list[tuple[str, Placed]]) -> Any:
        """The value with each tensor in a buffer of its own, which is also added to `placed`."""
        layout = layouts.get(name, "contiguous")
        if type(value) is Slot:
            blank = np.frombuffer(bytes([poison(value.dtype)]) * value.dtype.itemsize, value.dtype)
            placed.append((name, Placed(np.broadcast_to(blank[0], value.shape), layout, _AROUND_RESULT)))
        elif type(value) is np.ndarray:
            # A kernel that strays among indices should give a wrong value, and not take the process down.
            is_index = name in self.indices
            around = 0 if is_index else _AROUND_RESULT if name in self.inplace else poison(value.dtype)
            placed.append((name, Placed(value, layout, around, is_index)))
        elif name == OUT or type(value) is list:
            return type(value)([self._placed(name, item, layouts, placed) for item in value])
        else:
            return value
        return placed[-1][1]

    def _results(self, returned: Any, given: Mapping[str, Any], slots: Any) -> Any:
        count = len(slots) if type(slots) is tuple else None
        if self.is_gradient and type(returned) is tuple and any(part is None for part in returned):
            returned = tuple(part for part in returned if part is not None)
            returned = returned[0] if count is None and len(returned) == 1 else returned
        return collected(returned, [name and given[name] for name in self.inplace], count) if self.inplace else returned

    def _changed(self, names: Iterable[str]) -> Flaw | None:
        for name in names:
            if name not in (OUT, *self.inplace, *self.overwrites):
                return Flaw("input changed", f"{name} was changed by the call", name)
        return None

    def _damage(self, placed: list[tuple[str, Placed]]) -> Flaw | None:
        touched = [(name, each) for name, each in placed if not each.is_untouched()]
        for name, each in touched:
            if each.has_stray_write():
                return Flaw("stray write", f"memory next to {name.rstrip('=')} was written to, outside the tensor")
        return self._changed(name for name, _ in touched)

    def _overwritten(self, library: Library, returned: Any, results: Any) -> Flaw | None:
        """Whether this call has changed what the last one returned."""
        changed = any(library.taken(old).tobytes() != was for old, was in self._last)  # type: ignore[union-attr]
        pairs = zip(flattened(returned)[:4], flattened(results), strict=False)
        self._last = [(old, array.tobytes()) for old, array in pairs if type(array) is np.ndarray and array.size < 4096]
        return Flaw("state kept", "the call overwrote the result of the call before it") if changed else None


def slots_in(results: Any) -> list[Slot]:
    return [results] if type(results) is Slot else [slot for part in results for slot in slots_in(part)]


def _swapped(value: Any, handed: Mapping[Placed, Any]) -> Any:
    if type(value) is Placed:
        return handed[value]
    return type(value)([_swapped(part, handed) for part in value]) if type(value) in (list, tuple) else value


def _taken(library: Library, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_taken(library, part) for part in value]
    array = library.taken(value)
    return "None" if value is None else f"a {type(value).__name__}" if array is None else array.copy()
