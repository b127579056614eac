"""One call of a kernel: its arguments, how they lie in memory, and what can be wrong with the answer."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opsem.differential.conventions import PLAIN, Convention
from opsem.differential.dtypes import Array, DType, converted, is_float, peak
from opsem.differential.generating.frames import Frame, Recipe
from opsem.differential.generating.solver import Values
from opsem.differential.operators import ProbedOperator
from opsem.differential.running.layouts import Placed, poison
from opsem.spec import Operator
from opsem.spec.adjoints import holds_reals

OUT = "out="
"""Stands among the arguments' names for the buffer that a kernel writes to."""
DEATHS = frozenset({"crash", "hang"})
"""The kinds of flaw that end the kernel's process."""


@dataclass(frozen=True)
class Origin:
    """What a case was built from, which is what shrinking varies."""

    frame: Frame
    sizes: Values
    recipe: Recipe
    values: Values


@dataclass(frozen=True, eq=False)
class Case:
    op: Operator
    arguments: Mapping[str, Any]
    layouts: Mapping[str, str] = field(default_factory=dict)
    """For each tensor that is not contiguous."""
    origin: Origin | None = None
    convention: Convention = PLAIN
    dtype: DType | None = None
    """That of the tensors for which the convention names none."""
    is_ordinary: bool = False
    """Whether its floats are random and of modest size, so that rounding errors are typical."""

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple([self.arguments[p.name] for p in self.op.parameters if not p.keyword_only])

    @property
    def options(self) -> dict[str, Any]:
        return {
            p.name: self.arguments[p.name] for p in self.op.parameters if p.keyword_only and p.name in self.arguments
        }

    def tensors(self) -> Iterator[tuple[str, Array]]:
        for name, value in self.arguments.items():
            if type(value) is np.ndarray:
                yield name, value
            elif type(value) is list:
                yield from ((name, item) for item in value if type(item) is np.ndarray)

    def with_floats(self, change: Callable[[Array], Any]) -> Case:
        def changed(_: str, array: Array) -> Array:
            return converted(change(array.astype(np.float64)), array.dtype) if is_float(array.dtype) else array

        return replace(self.with_tensors(changed), origin=None, is_ordinary=False)

    def widened(self) -> Case:
        """With the value tensors in one dtype that holds them all exactly, as the reference takes them."""
        names = [p.name for p in self.op.parameters if p.type and holds_reals(p.type.sort)]
        dtypes = {array.dtype for name, array in self.tensors() if name in names}
        has_floats = any(map(is_float, dtypes | {self.dtype or np.dtype(bool)}))
        wide = np.dtype(np.float64 if has_floats else np.int64)
        return self.with_tensors(lambda name, array: array.astype(wide) if name in names else array)

    def laid_out(self) -> Case:
        """With each tensor as a view that has its layout."""

        def view(name: str, array: Array) -> Array:
            return Placed(array, self.layouts[name], poison(array.dtype)).view if name in self.layouts else array

        return self.with_tensors(view)

    def with_tensors(self, change: Callable[[str, Array], Array]) -> Case:
        def changed(name: str, value: Any) -> Any:
            if type(value) is list:
                return [changed(name, item) for item in value]
            return change(name, value) if type(value) is np.ndarray else value

        return replace(self, arguments={name: changed(name, value) for name, value in self.arguments.items()})

    @property
    def is_empty(self) -> bool:
        return any(not array.size for _, array in self.tensors())

    @property
    def is_degenerate(self) -> bool:
        """Whether some tensor is empty, or holds a NaN or an infinity."""
        return self.is_empty or self.holds(lambda x: ~np.isfinite(x))

    def magnitudes(self) -> list[float]:
        """The greatest finite one in each float tensor, and at least 1."""
        return [max(peak(x), 1.0) for _, x in self.tensors() if is_float(x.dtype)]

    def holds(self, test: Callable[[Array], Any]) -> bool:
        """Whether some float element passes the test."""
        return any(is_float(array.dtype) and test(array).any() for _, array in self.tensors())


def built(op: Operator, frame: Frame, sizes: Values, recipe: Recipe, values: Values | None = None) -> Case | None:
    """None if no elements were found that meet the requirements at these sizes."""
    is_ordinary = values is None and recipe.is_ordinary
    values = frame.mended(frame.drawn(sizes, recipe) if values is None else values, sizes, recipe)
    if values is None:
        return None
    origin = Origin(frame, sizes, recipe, values)
    arguments = frame.variant.arguments(values)
    if isinstance(op, ProbedOperator):
        arguments = op.completed(arguments, recipe.fill)
    return Case(op, arguments, {}, origin, frame.variant.convention, recipe.dtype, is_ordinary)


@dataclass(frozen=True)
class Flaw:
    kind: str
    """wrong value, wrong shape, wrong dtype, wrong structure, input changed, stray write, state kept, exception,
    crash, hang or missing validation. Of a Triton kernel also: out of bounds, undefined value, race, overflow, launch
    or endless loop."""
    message: str
    result: str = "out"
    index: tuple[int, ...] | None = None
    expected: Any = None
    actual: Any = None
    bound: float | None = None
    is_typical: bool = False
    """Whether it is in the errors of many elements, and not in any one."""
    is_refusal: bool = False
    """Whether it is an exception that the kernel's own code has raised on purpose."""
    emulation: str | None = None
    """If Triton's kernels were run on NumPy, the arguments with which `opsem.emulate` does so again."""

    @property
    def symptom(self) -> str:
        """What two failures share if they may have one cause: for an exception, its words."""
        if self.kind != "exception":
            return self.kind
        return re.sub(r"\(at .*|\b(nan|inf|None|True|False)\b|\de|[^A-Za-z]", "", self.message.partition("\n")[0])[:200]


@dataclass
class Verdict:
    flaw: Flaw | None = None
    entries: dict[str, int] = field(default_factory=dict)
    """How many were compared by "bits", "exactly" and so on, and how many were "undecided"."""
    worst: float = 0.0
    """The greatest error, as a share of its bound."""
    is_repeat: bool = False
    """Whether the same results have been judged before, in another layout."""
    slopes: Sequence[float] = ()
    """On ordinary values: for each tensor of the result, the relative error that its elements share."""
    other_slopes: dict[str, Sequence[float]] = field(default_factory=dict)
    """The same for each other way in which the call may go."""
    is_doubtful: bool = False
    """Whether it has no flaw only for want of further runs."""

    def count(self, how: str, entries: int) -> None:
        self.entries[how] = self.entries.get(how, 0) + entries
