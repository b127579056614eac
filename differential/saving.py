"""Cases on disk: a JSON index with a format version, and the tensors beside it in safetensors."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from opsem.differential.cases import Case
from opsem.differential.domain import UsageError
from opsem.differential.fills import Array
from opsem.differential.layouts import LAYOUTS
from opsem.spec import Operator
from opsem.spec.sorts import INDEX

FORMAT, VERSION = "opsem-cases", 1
INDEX_FILE, TENSORS_FILE = "cases.json", "tensors.safetensors"


def _encoded(key: str, value: Any, tensors: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        tensors[key] = value.copy()
        return {"tensor": key}
    if isinstance(value, list | tuple):
        return [_encoded(f"{key}.{k}", part, tensors) for k, part in enumerate(value)]
    if isinstance(value, Mapping):
        return {name: _encoded(f"{key}.{name}", part, tensors) for name, part in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    return {"real": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def save(parent: Path, name: str, header: Mapping[str, Any], cases: Sequence[Mapping[str, Any]]) -> Path:
    """In a folder whose name follows from the contents, so that the same failure is kept once."""
    tensors: dict[str, Array] = {}
    entries = [_encoded(str(k), case, tensors) for k, case in enumerate(cases)]
    index = json.dumps({"format": FORMAT, "version": VERSION, **header, "cases": entries}, indent=2).encode()
    data = safetensors.numpy.save(tensors)
    folder = parent / f"{name}-{hashlib.sha256(index + data).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TENSORS_FILE).write_bytes(data)
    (folder / INDEX_FILE).write_bytes(index + b"\n")
    return folder


@dataclass(frozen=True)
class Saved:
    path: Path
    index: Mapping[str, Any]

    def field(self, name: str, kind: Any) -> Any:
        if not isinstance(self.index.get(name), kind):
            raise UsageError(f'{self.path} is damaged: "{name}" is missing or has the wrong type')
        return self.index.get(name)

    def cases(self, op: Operator) -> list[Case]:
        file = self.path.with_name(TENSORS_FILE)
        try:
            tensors = safetensors.numpy.load_file(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{file} cannot be read: {error}") from None
        sequences = {p.name for p in op.parameters if p.type and p.type.sort is INDEX}

        def decoded(value: Any) -> Any:
            if isinstance(value, dict):
                return tensors[value["tensor"]] if "tensor" in value else float(value["real"])
            return [*map(decoded, value)] if isinstance(value, list) else value

        found = []
        for entry in self.field("cases", list):
            try:
                given = {name: decoded(value) for name, value in entry["arguments"].items()}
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
            found.append(Case(op, arguments, layouts))
        if not found:
            raise UsageError(f"{self.path} holds no case")
        return found


def load(path: Path) -> Saved:
    """A folder, or either file in it."""
    path = path / INDEX_FILE if path.is_dir() else path.with_name(INDEX_FILE) if path.name == TENSORS_FILE else path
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
