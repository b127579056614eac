"""Caffe2's workspace: named blobs, and its operators over opsem's definitions. docs/workspace.md has the rules."""

import inspect
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsem.spec import SpecError
from opsem.spec.errors import did_you_mean
from opsem.workspace.devices import Blob, OnDevice, device_of, moved
from opsem.workspace.operators import OPERATORS, Adapter

__all__ = [
    "BlobDevice",
    "Blobs",
    "CreateOperator",
    "FeedBlob",
    "FetchBlob",
    "HasBlob",
    "OperatorDef",
    "ResetWorkspace",
    "RunOperatorOnce",
    "WorkspaceError",
]

_blobs: dict[str, Blob | str | bytes] = {}
"""Nothing in it is ever written to, so blobs may share memory."""


class WorkspaceError(SpecError, RuntimeError):
    """A refusal. It is a RuntimeError, as in Caffe2, and a SpecError, as elsewhere in opsem."""


@dataclass(frozen=True)
class OperatorDef:
    type: str
    input: tuple[str, ...]
    output: tuple[str, ...]
    attrs: Mapping[str, Any]


def FeedBlob(name: str, arr: Any) -> bool:
    """Put a copy of an array, or a string, under a name."""
    _names([name])
    if isinstance(arr, str | bytes):
        _blobs[name] = arr
        return True
    if isinstance(arr, np.ma.MaskedArray):
        raise WorkspaceError(f"FeedBlob({name!r}): the mask of a masked array would be lost: pass its .filled(...)")
    if not isinstance(arr, np.ndarray):
        raise WorkspaceError(
            f"FeedBlob({name!r}) takes a NumPy array or a string, not the {type(arr).__name__} {reprlib.repr(arr)}: "
            "pass np.array(..., dtype)"
        )
    if arr.dtype.hasobject and not all(isinstance(entry, str | bytes) for entry in arr.flat):
        raise WorkspaceError(f"FeedBlob({name!r}): an array of objects may hold only strings")
    _blobs[name] = np.array(arr, order="C")
    return True


def FetchBlob(name: str) -> Any:
    """A copy of a blob, on the CPU."""
    blob = _blob(name)
    return blob if isinstance(blob, str | bytes) else np.array(moved(blob, "cpu"), order="C")


def HasBlob(name: str) -> bool:
    return _names([name])[0] in _blobs


def Blobs() -> list[str]:
    return sorted(_blobs)


def BlobDevice(name: str) -> str:
    """Where a blob is: "cpu", or a name such as "cuda:0"."""
    return device_of(_blob(name))


def ResetWorkspace() -> bool:
    _blobs.clear()
    return True


def CreateOperator(name: str, inputs: str | Iterable[str], outputs: str | Iterable[str], **attrs: Any) -> OperatorDef:
    """As in Caffe2, it is checked when it is run, and an attribute that is None is absent."""
    given = {key: value for key, value in attrs.items() if value is not None}
    return OperatorDef(name, _names(inputs), _names(outputs), given)


def RunOperatorOnce(operator: OperatorDef) -> bool:
    """Set every output, or else raise WorkspaceError and change nothing."""
    if not isinstance(operator, OperatorDef):
        raise WorkspaceError(f"RunOperatorOnce takes what CreateOperator gives, not {reprlib.repr(operator)}")
    _require_known("operator", operator.type, OPERATORS)
    try:
        results = _results(OPERATORS[operator.type], operator)
    except SpecError as error:
        shown = [*operator.input[:6], *["..."] * (len(operator.input) > 6)]
        raise WorkspaceError(f"{operator.type}({', '.join(shown)}): {error}") from None
    _blobs.update(dict(zip(operator.output, results, strict=True)))
    return True


def _results(rule: Adapter, operator: OperatorDef) -> list[Blob]:
    inputs, outputs = operator.input, operator.output
    parameters = inspect.signature(rule.function).parameters
    attributes = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY and name != "shards"]
    for name in operator.attrs:
        _require_known("attribute", name, attributes)
    rule.require_names(inputs, outputs)
    for name, times in Counter(outputs).most_common(1):
        if times > 1:
            raise SpecError(f"{name!r} is named as {times} outputs, so all but one would be lost")
    blobs = [*map(_blob, inputs)]
    for name, blob in zip(inputs, blobs, strict=True):
        if isinstance(blob, str | bytes):
            raise SpecError(f"{name!r} is a string, not a tensor: feed an array of strings")
        if isinstance(blob, OnDevice) and not rule.is_copy:
            raise SpecError(f"{name!r} is on {blob.device}, and this operator runs on the CPU: use CopyGPUToCPU first")
    shards = {"shards": len(outputs) // len(inputs)} if rule.outputs is None else {}
    return [*rule.function(*blobs, **operator.attrs, **shards)]


def _names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else (given,)
    for name in names:
        if not isinstance(name, str):
            raise WorkspaceError(f"a blob is named by a string, not by {reprlib.repr(name)}")
    return names


def _blob(name: str) -> Blob | str | bytes:
    _require_known("blob", _names([name])[0], _blobs)
    return _blobs[name]


def _require_known(noun: str, name: Any, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        others = f"; the {noun}s are {', '.join([*known][:20])}{', ...' * (len(known) > 20)}"
        hint = did_you_mean(str(name), known) or (others if known else f"; there are no {noun}s")
        raise WorkspaceError(f"there is no {noun} {name!r}{hint}")
