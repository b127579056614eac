"""Cases that only the reference can vouch for: NaN where it reads nothing, operands that overlap, huge integers."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from opsem.differential.dtypes import is_float
from opsem.differential.generating.fills import HUGE_INTEGERS, OVERLAPPING, SLOW_DECAY, UNREAD
from opsem.differential.probing.probes import Run
from opsem.differential.probing.recurrences import DECAY
from opsem.differential.probing.surveys import Survey
from opsem.differential.running.layouts import LAYOUTS, corner_of
from opsem.differential.running.libraries import laid_out
from opsem.frontends.torch.counting import WIDENS_INDICES
from opsem.frontends.torch.references import Reference
from opsem.frontends.torch.widening import Wide, name_of_dtype

_MEMORY = 512
"""The steps over which a slow decay keeps a state. At the usual rates a lost or rounded one is soon forgotten."""
_NARROW = (torch.int16, torch.int8, torch.uint8)
"""They are only tried where the reference converts its indices, and so expects them."""


class HardCases:
    def __init__(self, reference: Reference, survey: Survey, tensors: Mapping[str, torch.Tensor]) -> None:
        self.reference, self.survey, self._tensors = reference, survey, tensors
        self._base = survey.prober.arguments(survey.prober.base)
        structures = survey.description.structures
        selecting = [name for name in tensors if name in structures and structures[name].kind != "integers"]
        self.indices = [name for name in selecting if tensors[name].dtype is tensors[selecting[0]].dtype]
        """The tensors that take the index dtype of a case."""
        self._decays = [name for name, ends in survey.description.ranges.items() if ends == DECAY]
        bounds = [axis for name in selecting for end in [structures[name].most] if end for axis in end.axes]
        read = {member.name for axis in bounds for member in survey.axes.members(axis)}
        self._read_in_part = [name for name, x in tensors.items() if name in read and x.is_floating_point()]

    @cached_property
    def fills(self) -> list[str]:
        has_returned = len(self.survey.usual.shapes) > len(self.reference.left)
        wanted = {
            UNREAD: self._read_in_part and has_returned,
            OVERLAPPING: self._operand,
            HUGE_INTEGERS: self.survey.large_integers,
            SLOW_DECAY: self._decays,
        }
        return [fill for fill, is_wanted in wanted.items() if is_wanted]

    def account(self) -> Iterator[str]:
        if len(self.index_dtypes) > 1:
            yield f"the dtype of {', '.join(self.indices)}: {', '.join(self.index_dtypes)}"
        if UNREAD in self.fills:
            yield f"NaN in what the reference does not read of {', '.join(self._read_in_part)}"
        if self._operand:
            yield f"{self._operand} as a view of {self.reference.changed[0]}"
        yield from (f"{name}, up to {max(values):,}" for name, values in self.survey.large_integers.items())

    def completed(self, arguments: dict[str, Any], fill: str) -> dict[str, Any]:
        if fill == UNREAD:
            return self._poisoned(arguments)
        if fill == SLOW_DECAY:
            slow = {
                name: np.asarray(x / _MEMORY, x.dtype) for name in self._decays if (x := arguments[name]) is not None
            }
            return arguments | slow
        if fill == OVERLAPPING and self._operand:
            corner = corner_of(arguments[self.reference.changed[0]], arguments[self._operand].shape)
            return arguments if corner is None else arguments | {self._operand: np.array(corner)}
        turn = sum(x.size for x in arguments.values() if type(x) is np.ndarray)
        large = {name: values for name, values in self.survey.large_integers.items() if arguments[name] >= 0}
        return arguments | {name: values[-1 - turn % 2 * (turn % len(values))] for name, values in large.items()}

    def layouts(self, fill: str) -> dict[str, str]:
        """Those that a case has in any event."""
        return self._own_layouts | ({self._operand: OVERLAPPING} if fill == OVERLAPPING and self._operand else {})

    @cached_property
    def _own_layouts(self) -> dict[str, str]:
        """A kernel may need its example's, as for weights that are stored by columns."""
        strided = {name: x for name, x in self._tensors.items() if not x.is_contiguous()}
        pairs = [(name, layout) for name in strided for layout in ("permuted", "transposed")]
        return {
            name: layout for name, layout in pairs if LAYOUTS[layout](strided[name].shape) == [*strided[name].stride()]
        }

    def _poisoned(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """NaN wherever no result has a slope, in each tensor for which the reference then gives the same."""
        reference, rng = self.reference, np.random.default_rng(0)
        names = [name for name in self._read_in_part if arguments[name] is not None]
        if not (usual := reference.attempt(arguments)) or usual.results is None:
            return arguments
        returned = Run(usual.results[: len(usual.results) - len(reference.left)])
        count = sum(is_float(x.dtype) for x in returned.results or ())
        slopes: list[Any] = [None] * len(names)
        with contextlib.suppress(RuntimeError):  # it has no autograd
            dy = lambda k, shape: np.asarray(rng.standard_normal(shape) * (k < count))  # noqa: E731
            slopes = reference.gradients(reference.tensors(arguments), names, dy, reference.plain())
        for name, slope in zip(names, slopes, strict=True):
            if slope is not None:
                poisoned = arguments | {
                    name: np.where(slope == 0, np.nan, arguments[name]).astype(arguments[name].dtype)
                }
                found = (reference.attempt(poisoned).results or [])[: len(returned.shapes)]
                arguments = poisoned if Run(found).is_like(returned) else arguments
        return arguments

    @cached_property
    def _operand(self) -> str | None:
        """One that an elementwise reference broadcasts into the argument that it writes, and may take as its view."""
        changed, floats = self.reference.changed, [name for name, x in self._tensors.items() if x.is_floating_point()]
        if len(changed) != 1 or self.survey.axes.mixing or len(floats) < len(self._tensors):
            return None
        (written,) = changed
        for name in [
            name for name in floats if name != written and self._tensors[name].dtype is self._tensors[written].dtype
        ]:
            if (corner := corner_of(self._base[written], self._base[name].shape)) is None:
                continue

            def as_view(given: dict[str, Any], name: str = name) -> dict[str, Any]:
                return given | {name: Wide(corner_of(given[written].wide, given[name].shape), given[name].dtype)}

            arguments = self._base | {name: np.array(corner)}
            if self.reference.attempt(arguments, as_view).is_like(self.reference.attempt(arguments)):
                return name
        return None

    @cached_property
    def index_dtypes(self) -> list[str]:
        """The example's, and others in which the reference gives the same."""
        usual, structures = self.survey.usual, self.survey.description.structures
        found = [self._tensors[name].dtype for name in self.indices[:1]]
        are_indices = all(structures[name].kind == "indices" for name in self.indices)
        is_signed = any(structures[name].sentinel is not None or structures[name].least for name in self.indices)

        def narrowed(dtype: torch.dtype, given: dict[str, Any]) -> dict[str, Any]:
            return given | {name: given[name].to(dtype) for name in self.indices}

        for dtype in [torch.int32, *_NARROW[: 3 - is_signed] * are_indices] if found else ():
            small = self._base | {name: self._base[name].clip(None, 127) for name in self.indices if dtype in _NARROW}
            run = self.reference.attempt(small, partial(narrowed, dtype))
            is_expected = dtype not in _NARROW or run.work[WIDENS_INDICES] > usual.work[WIDENS_INDICES]
            is_same = run.dtypes == usual.dtypes and run.is_like(self.reference.attempt(small))
            found += [dtype] * (dtype.itemsize < found[0].itemsize and is_expected and is_same)
        return [*map(name_of_dtype, found)]

    @cached_property
    def contiguous(self) -> list[str]:
        """The arguments on which the reference calls `view`. It takes no other layout, and so no kernel has to."""

        def strided(names: Collection[str], layout: str, given: dict[str, Any]) -> dict[str, Any]:
            for name in names:
                x = given[name]
                view = laid_out((x.wide if isinstance(x, Wide) else x).numpy(), layout, "torch")
                given[name] = Wide(view, x.dtype) if isinstance(x, Wide) else view
            return given

        def takes_any(names: Collection[str]) -> bool:
            changes = (partial(strided, names, layout) for layout in ("transposed", "permuted", "padded"))
            return all(self.reference.attempt(self._base, change, is_lazy=True) for change in changes)

        if takes_any(self._tensors):
            return []
        return [name for name in self._tensors if not takes_any([name])] or [*self._tensors]
