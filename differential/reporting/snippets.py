"""A failing case as Python that can be pasted and run, and the names by which its code can be found again."""

import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opsem.differential.cases import OUT, Case
from opsem.differential.dtypes import Array, bits, is_float
from opsem.differential.generating.fills import OVERLAPPING
from opsem.differential.operators import ImportedOperator, ProbedOperator, forward_of
from opsem.differential.running.harness import Harness, Slot
from opsem.differential.running.libraries import Adapter, Autograd, unwrapped
from opsem.differential.running.named import NamedKernel
from opsem.spec import Operator
from opsem.spec.gradients import DerivedGradient
from opsem.spec.operators import catalogue

_WRITTEN_OUT = 48
"""A tensor of more elements is loaded from the saved case, unless it has a simple pattern."""
_IMPORTS = {
    "bfloat16": "import ml_dtypes",
    "float8": "import ml_dtypes",
    "np.": "import numpy as np",
    "opsem.": "import opsem",
    "Named(": "from opsem.checking import Named",
    "object_at(": "from opsem.loading import object_at",
    "Autograd(": "from opsem.differential import Autograd",
    "Flattened(": "from opsem.frontends.torch.calls import Flattened, Form",
    "corner_of(": "from opsem.differential.running.layouts import corner_of",
    "laid_out(": "from opsem.differential import laid_out",
    "load(Path(": "from pathlib import Path\nfrom opsem.differential.saving import load",
}
"""By what a snippet says that needs them."""


def name_of(kernel: Any) -> str:
    function = unwrapped(kernel)
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def target_of(thing: Any) -> str | None:
    """What the command line takes for an operator or a kernel. None for a lambda or a closure."""
    if isinstance(thing, Operator) and catalogue().get(thing.name) is thing:
        return thing.name
    if isinstance(thing, DerivedGradient):
        return (forward := target_of(thing.of)) and f"{forward}_grad"
    if isinstance(thing, NamedKernel):
        return thing.target
    if isinstance(thing, ImportedOperator):
        return thing.target or target_of(thing.reference)
    function = thing.function if isinstance(thing, Operator) else thing
    module, name = sys.modules.get(getattr(function, "__module__", None) or ""), name_of(function)
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not thing:
        return None
    is_installed = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    return f"{module.__name__ if is_installed else os.path.abspath(file).removeprefix(os.getcwd() + os.sep)}:{name}"


def _bound_to(name: str, thing: Any) -> str:
    target = target_of(thing)
    if target is None:
        return f"{name} = {name_of(thing) if name_of(thing).isidentifier() else '...'}  # yours"
    return f"{name} = {'object_at' if ':' in target else 'Named'}({target!r})"


def _number(value: Any) -> str:
    text = str(value)
    return {"nan": "np.nan", "inf": "np.inf", "-inf": "-np.inf", "-0": "-0.0"}.get(text, text)


def _nested(array: Array) -> str:
    return "[" + ", ".join(map(_nested, array)) + "]" if array.ndim else _number(array[()])


def _array(name: str, array: Array, stored: str) -> list[str]:
    dtype = f"{'np' if hasattr(np, array.dtype.name) else 'ml_dtypes'}.{array.dtype}"
    plain_nan = np.array(np.nan).astype(array.dtype) if is_float(array.dtype) else array
    if is_float(array.dtype) and (np.isnan(array) & (bits(array) != bits(plain_nan))).any():
        if array.size <= _WRITTEN_OUT:
            return [f"{name} = np.array({bits(array).tolist()}, np.{bits(array).dtype}).view({dtype})"]
        return [f"{name} = {stored}"]
    if 0 < array.size <= 8:
        return [f"{name} = np.array({_nested(array)}, {dtype})"]
    patterns, counts = np.unique(bits(array), return_counts=True)
    usual = patterns[np.argmax(counts)] if array.size else bits(np.zeros((), array.dtype))[()]
    others = np.argwhere(bits(array) != usual)
    if len(others) <= 4:
        lines = [f"{name} = np.full({array.shape}, {_number(np.asarray(usual).view(array.dtype)[()])}, {dtype})"]
        return lines + [f"{name}[{', '.join(map(str, k))}] = {_number(array[tuple(k)])}" for k in others]
    for start in (0, 1):
        if (array.ravel() == np.arange(start, array.size + start).astype(array.dtype)).all():
            return [f"{name} = np.arange({start}, {array.size + start}).astype({dtype}).reshape({array.shape})"]
    return [f"{name} = np.array({_nested(array)}, {dtype})" if array.size <= _WRITTEN_OUT else f"{name} = {stored}"]


def snippet(case: Case, harness: Harness, slots: Any, folder: Path | None, emulation: str | None = None) -> str:
    """`slots` is None for arguments that the operator refuses, and `emulation` unless Triton was run on NumPy."""
    writer = _Writer(case, harness, folder)
    lines = [*writer.arguments(), *writer.function("kernel", unwrapped(harness.kernel))]
    if slots is None:
        lines.append(f"kernel({writer.call(writer.handed)})  # should raise")
    else:
        actual = [*writer.actual(slots)]
        if emulation is not None:
            actual = [f"with opsem.emulate({emulation}):", *[f"    {line}" for line in actual]]
        lines += [*writer.expected(), *actual, r'print(expected, actual, sep="\n")']
    text = "\n".join(lines)
    return "\n".join([*dict.fromkeys(line for word, line in _IMPORTS.items() if word in text), text])


def _adapted(kernel: Any, name: str) -> str:
    return kernel.source(_adapted(kernel.kernel, name)) if isinstance(kernel, Adapter) else name


class _Writer:
    """The lines of a snippet, part by part."""

    def __init__(self, case: Case, harness: Harness, folder: Path | None) -> None:
        self.case, self.harness, self.folder = case, harness, folder
        self.handed = {
            name: f"[{self._laid_out(name, 'part')} for part in {name}]"
            if type(case.arguments[name]) is list
            else self._laid_out(name, name)
            for name, _ in case.tensors()
        }
        """How each tensor is written in a call of the kernel."""

    def _laid_out(self, name: str, text: str) -> str:
        library, device = self.harness.library, self.harness.device
        words = [self.case.layouts.get(name, "contiguous"), *filter(None, (library, device) * (library != "numpy"))]
        return text if words == ["contiguous"] else f"laid_out({text}, {', '.join(map(repr, words))})"

    def _stored(self, key: str) -> str:
        if self.folder is None:
            return f"...  # too long to show: report.failures[0].case.arguments[{key.partition('.')[0]!r}]"
        return f"load(Path({str(self.folder)!r})).tensors['0.arguments.{key}']"

    def _buffers(self, slot: Any) -> str:
        if type(slot) is Slot:
            return self._laid_out(OUT, f"np.ones({slot.shape}, {slot.dtype.name!r})")
        return f"{type(slot).__name__}([{', '.join(map(self._buffers, slot))}])"

    def call(self, texts: Mapping[str, str]) -> str:
        keywords = self.harness.keywords
        return ", ".join(f"{name}=" * (name in keywords) + texts.get(name, name) for name in self.case.arguments)

    def arguments(self) -> Iterator[str]:
        for name, value in self.case.arguments.items():
            if type(value) is np.ndarray:
                yield from _array(name, value, self._stored(name))
            elif name in self.handed:
                yield f"{name} = [None] * {len(value)}"
                for k, item in enumerate(value):
                    yield from _array(f"{name}[{k}]", item, self._stored(f"{name}.{k}"))
            else:
                yield f"{name} = {_number(value) if isinstance(value, float) else repr(value)}"

    def function(self, name: str, thing: Any) -> Iterator[str]:
        """Bind a name to the kernel or the reference, or to its autograd if that is what failed."""
        yield _bound_to(name, thing)
        if isinstance(self.harness.kernel, Adapter):
            yield f"{name} = {_adapted(self.harness.kernel, name)}"

    def expected(self) -> Iterator[str]:
        case = self.case
        forward = forward_of(case.op) if isinstance(self.harness.kernel, Autograd) else case.op
        if isinstance(forward, ProbedOperator) and self.harness.library == "torch":
            yield from self.function("reference", forward if target_of(forward) else forward.reference)
            returns = [None] * (len(forward.trace().results) > len(forward.left))
            yield from self._called(
                "expected", "reference", [*returns, *forward.left] if forward is case.op else [], ()
            )
            return
        op = case.op.name
        if target := target_of(case.op):
            op = f"object_at({target!r})" if ":" in target else f"opsem.ops.{target}"
        wide = case.widened() if case.convention.dtypes else case
        casts = {
            name: f"{name}.astype(np.{value.dtype})"
            for name, value in wide.arguments.items()
            if type(value) is np.ndarray and value is not case.arguments[name]
        }
        yield f"expected = opsem.evaluate({op}, {self.call(casts)})"

    def actual(self, slots: Any) -> Iterator[str]:
        if self.harness.out:
            yield f"kernel({self.call(self.handed)}, out=(actual := {self._buffers(slots)}))"
        else:
            yield from self._called("actual", "kernel", self.harness.inplace, slots)

    def _called(self, result: str, function: str, inplace: Sequence[str | None], slots: Any) -> Iterator[str]:
        handed, receivers = dict(self.handed), {name: f"{name}_{result}" for name in inplace if name}
        for name, after in receivers.items():
            yield f"{after} = {f'{name}.copy()' if handed[name] == name else handed[name]}"
        for name, layout in self.case.layouts.items():
            if layout == OVERLAPPING and receivers:
                handed[name] = f"corner_of({next(iter(receivers.values()))}, {name}.shape)"
        yield f"{'returned' if receivers else result} = {function}({self.call(handed | receivers)})"
        if receivers:
            parts = [receivers.get(name or "", "returned") for name in inplace]
            parts += ["returned"] if type(slots) is tuple and len(slots) > len(parts) else []
            yield f"{result} = {', '.join(parts)}"
