"""A failing case as Python that can be pasted and run, and the names by which its code can be found again."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np

from opsem.differential.cases import OUT, Case
from opsem.differential.dtypes import Array, bits, is_float
from opsem.differential.operators import ImportedOperator
from opsem.differential.running.harness import Harness, Slot
from opsem.differential.running.libraries import Autograd
from opsem.spec import Gradient, Operator
from opsem.spec.gradients import DerivedGradient
from opsem.spec.operators import catalogue

_WRITTEN_OUT = 48


def name_of(kernel: Any) -> str:
    return (
        name_of(kernel.kernel) if isinstance(kernel, Autograd) else getattr(kernel, "__name__", type(kernel).__name__)
    )


def target_of(thing: Any) -> str | None:
    """What the command line takes for an operator or a kernel. None for a lambda or a closure."""
    if isinstance(thing, Operator) and catalogue().get(thing.name) is thing:
        return thing.name
    if isinstance(thing, DerivedGradient):
        return (forward := target_of(thing.of)) and f"{forward}_grad"
    if hasattr(thing, "opsem_target"):
        return str(thing.opsem_target)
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


def snippet(case: Case, harness: Harness, slots: Any, folder: Path | None) -> str:
    """`slots` is None for arguments that the operator refuses."""
    lines, handed = [], {}
    home = [] if harness.library == "numpy" else [harness.library, *[harness.device] * bool(harness.device)]

    def laid_out(name: str, text: str) -> str:
        words = [case.layouts.get(name, "contiguous"), *home]
        return text if words == ["contiguous"] else f"laid_out({text}, {', '.join(map(repr, words))})"

    def stored(key: str) -> str:
        if folder is None:
            return f"...  # too long to show: report.failures[0].case.arguments[{key.partition('.')[0]!r}]"
        return f"load(Path({str(folder)!r})).tensors['0.arguments.{key}']"

    def buffers(slot: Any) -> str:
        if type(slot) is Slot:
            return laid_out(OUT, f"np.ones({slot.shape}, {slot.dtype.name!r})")
        return f"{type(slot).__name__}([{', '.join(map(buffers, slot))}])"

    for name, value in case.arguments.items():
        if type(value) is np.ndarray:
            lines += _array(name, value, stored(name))
            handed[name] = laid_out(name, name)
        elif type(value) is list and value and type(value[0]) is np.ndarray:
            lines.append(f"{name} = [None] * {len(value)}")
            lines += [
                line for k, item in enumerate(value) for line in _array(f"{name}[{k}]", item, stored(f"{name}.{k}"))
            ]
            handed[name] = f"[{laid_out(name, 'part')} for part in {name}]"
        else:
            lines.append(f"{name} = {_number(value) if isinstance(value, float) else repr(value)}")

    def call(texts: dict[str, str]) -> str:
        return ", ".join(f"{name}=" * (name in harness.keywords) + texts.get(name, name) for name in case.arguments)

    kernel = harness.kernel
    lines.append(_bound_to("kernel", kernel.kernel if isinstance(kernel, Autograd) else kernel))
    if isinstance(kernel, Autograd) and isinstance(case.op, Gradient):
        how = (kernel.library, kernel.inputs, kernel.results, *filter(None, (kernel.written, kernel.receivers)))
        lines.append(f"kernel = Autograd(kernel, {', '.join(map(repr, how))})")
    if slots is None:
        lines.append(f"kernel({call(handed)})  # should raise")
    else:
        target = target_of(case.op)
        op = (
            f"opsem.ops.{target}"
            if target and ":" not in target
            else f"object_at({target!r})"
            if target
            else case.op.name
        )
        wide = case.widened() if case.convention.dtypes else case
        casts = {
            name: f"{name}.astype(np.{value.dtype})"
            for name, value in wide.arguments.items()
            if type(value) is np.ndarray and value is not case.arguments[name]
        }
        forward = case.op.of if isinstance(case.op, Gradient) and isinstance(kernel, Autograd) else case.op
        if isinstance(forward, ImportedOperator) and harness.library == "torch":
            lines.append(_bound_to("reference", forward if target_of(forward) else forward.reference))
            lines += [f"reference = Autograd(reference, {', '.join(map(repr, how))})"] if forward is not case.op else []
            lines.append(f"expected = reference({call(handed)})")
        else:
            lines.append(f"expected = opsem.evaluate({op}, {call(casts)})")
        if harness.out:
            lines.append(f"kernel({call(handed)}, out=(actual := {buffers(slots)}))")
        elif harness.inplace:
            receivers = {name: f"{name}_after" for name in harness.inplace if name}
            lines += [
                f"{after} = {handed[name]}{'.copy()' * (handed[name] == name)}" for name, after in receivers.items()
            ]
            lines.append(f"returned = kernel({call(handed | receivers)})")
            parts = [receivers.get(name or "", "returned") for name in harness.inplace]
            parts += ["returned"] * (type(slots) is tuple and len(slots) > len(parts))
            lines.append(f"actual = {', '.join(parts)}")
        else:
            lines.append(f"actual = kernel({call(handed)})")
        lines.append(r'print(expected, actual, sep="\n")')
    text = "\n".join(lines)
    imports = {
        "bfloat16": "import ml_dtypes",
        "float8": "import ml_dtypes",
        "np.": "import numpy as np",
        "opsem.": "import opsem",
        "Named(": "from opsem.checking import Named",
        "object_at(": "from opsem.loading import object_at",
        "Autograd(": "from opsem.differential import Autograd",
        "laid_out(": "from opsem.differential import laid_out",
        "load(Path(": "from pathlib import Path\nfrom opsem.differential.saving import load",
    }
    return "\n".join([*dict.fromkeys(line for word, line in imports.items() if word in text), text])
