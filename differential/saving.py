"""Cases on disk: a JSON index with a format version, and the tensors beside it in safetensors."""

import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from opsem.differential.cases import Case
from opsem.differential.dtypes import Array, dtype_named
from opsem.differential.errors import UsageError
from opsem.differential.running.layouts import LAYOUTS
from opsem.spec import Operator
from opsem.spec.sorts import INDEX

FORMAT, VERSION = "opsem-cases", 1
INDEX_FILE, TENSORS_FILE, RESULTS_FILE = "cases.json", "tensors.safetensors", "results.safetensors"
_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"},
    **{f"{kind[0].upper()}{width}": f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
"""By safetensors' names for them."""


def _encoded(key: str, value: Any, tensors: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        tensors[key] = np.asarray(value, order="C")
        return {"tensor": key}
    if isinstance(value, list | tuple):
        return [_encoded(f"{key}.{k}", part, tensors) for k, part in enumerate(value)]
    if isinstance(value, Mapping):
        return {name: _encoded(f"{key}.{name}", part, tensors) for name, part in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    return {"real": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def entry_of(case: Case) -> dict[str, Any]:
    return {"arguments": case.arguments, "layouts": case.layouts, "ordinary": case.is_ordinary}


def packed(header: Mapping[str, Any], cases: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, Array]]:
    tensors: dict[str, Array] = {}
    entries = [_encoded(str(k), case, tensors) for k, case in enumerate(cases)]
    return {"format": FORMAT, "version": VERSION, **header, "cases": entries}, tensors


def fingerprint(index: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    """Of what the two files say, however they are laid out. Exports store it, so it must never change."""
    digest = hashlib.sha256(json.dumps({**index, "id": None}, sort_keys=True).encode())
    for key, array in sorted(tensors.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _write(folder: Path, index: Mapping[str, Any], tensors: dict[str, Array]) -> None:
    """Both files are whole before either takes its place, so a write that fails leaves the folder as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        partial = Path(name)
        (partial / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
        try:
            safetensors.numpy.save_file(tensors, partial / TENSORS_FILE)
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder / TENSORS_FILE}: {error}") from None
        shutil.copymode(partial / INDEX_FILE, partial / TENSORS_FILE)  # the library leaves it to its owner alone
        for file in (INDEX_FILE, TENSORS_FILE):
            (partial / file).replace(folder / file)


def save(parent: Path, name: str, header: Mapping[str, Any], cases: Sequence[Mapping[str, Any]]) -> Path:
    """In a folder whose name follows from the contents, so that the same failure is kept once."""
    index, tensors = packed(header, cases)
    folder = parent / f"{name}-{fingerprint(index, tensors)[:8]}"
    _write(folder, index, tensors)
    return folder


def save_export(folder: Path, header: Mapping[str, Any], cases: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """With an id, by which results say which cases they answer. Gives the index."""
    index, tensors = packed({"id": None, **header}, cases)
    index["id"] = fingerprint(index, tensors)
    _write(folder, index, tensors)
    return index


def read_tensors(file: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors of a safetensors file, and its metadata. The library's own loader for NumPy has no float8."""
    try:
        entries = safetensors.deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
        with safetensors.safe_open(file, "numpy") as opened:
            return {
                key: np.frombuffer(entry["data"], dtype_named(_DTYPES[entry["dtype"]])).reshape(entry["shape"])
                for key, entry in entries
            }, opened.metadata() or {}
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror or error}") from None
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(f"{file} {_fault(file) or f'is not valid safetensors: {error}'}") from None


def _fault(file: Path) -> str | None:
    """Why the library refused a file. Its own message names neither the tensor nor the sizes."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        text = stream.read(min(length, size))
    if size <= 8:
        return f"is cut off: it has only {size} bytes" if size else "is empty"
    if not text.lstrip().startswith(b"{"):
        return "is partly written or is not safetensors: it does not start with 8 bytes of length and a JSON header"
    if len(text) < length:
        return f"is cut off in its header, which is said to have {length:,} bytes: the file has {size:,}"
    have, reached = size - 8 - length, 0
    try:
        header = {key: entry for key, entry in json.loads(text).items() if key != "__metadata__"}
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), code, shape = entry["data_offsets"], entry["dtype"], entry["shape"]
            if code not in _DTYPES:
                return f"gives {key} the dtype {code!r}, which is none of {', '.join(_DTYPES)}"
            if end - start != (needed := math.prod(shape) * dtype_named(_DTYPES[code]).itemsize):
                return f"gives {key} {end - start:,} bytes, but {code} of shape {shape} takes {needed:,}"
            if start != reached:
                return f"starts {key} at byte {start:,} of its data, but the tensors before it end at {reached:,}"
            if (reached := end) > have:
                return f"is cut off in {key}, which should end at byte {end:,} of its data: there are {have:,}"
    except ValueError, TypeError, KeyError, AttributeError:
        return None
    return f"has {have - reached:,} bytes after its last tensor" if have > reached else None


@dataclass(frozen=True)
class Saved:
    path: Path
    index: Mapping[str, Any]

    def field(self, name: str, kind: Any) -> Any:
        if not isinstance(self.index.get(name), kind):
            raise UsageError(f'{self.path} is damaged: "{name}" is missing or has the wrong type')
        return self.index.get(name)

    @cached_property
    def tensors(self) -> dict[str, Array]:
        return read_tensors(self.path.with_name(TENSORS_FILE))[0]

    def decoded(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self.decoded, value)]
        if not isinstance(value, dict):
            return value
        if isinstance(value.get("tensor"), str):
            return self.tensors[value["tensor"]]
        if isinstance(value.get("real"), str):
            return float(value["real"])
        return {name: self.decoded(part) for name, part in value.items()}

    def cases(self, op: Operator) -> list[Case]:
        sequences = {p.name for p in op.parameters if p.type and p.type.sort is INDEX}
        found = []
        for entry in self.field("cases", list):
            try:
                given = {name: self.decoded(value) for name, value in entry["arguments"].items()}
                given |= {name: tuple(given[name]) for name in sequences if given.get(name) is not None}
                arguments = {p.name: given.pop(p.name) for p in op.parameters if p.name in given or not p.keyword_only}
                layouts = {**entry["layouts"]}
                for layout in {*layouts.values()} - LAYOUTS.keys():
                    raise KeyError(layout)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"there is no {error}" if isinstance(error, KeyError) else error
                raise UsageError(f"{self.path} is damaged, or is not about {op.name}: {cause}") from None
            if given:
                raise UsageError(f"{self.path}: {op.name} has no parameter {next(iter(given))!r}")
            found.append(Case(op, arguments, layouts, is_ordinary=entry.get("ordinary") is True))
        if not found:
            raise UsageError(f"{self.path} holds no case")
        return found


def load(path: Path) -> Saved:
    """A folder, or a file in it."""
    is_beside = path.name in (TENSORS_FILE, RESULTS_FILE)
    path = path / INDEX_FILE if path.is_dir() else path.with_name(INDEX_FILE) if is_beside else path
    try:
        index = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise UsageError(f'{path} is not a saved case: it does not say "format": "{FORMAT}"')
    saved = Saved(path, index)
    if saved.field("version", int | float) != VERSION:
        raise UsageError(f"{path} has format version {index['version']}, and this opsem reads {VERSION}: upgrade opsem")
    return saved
