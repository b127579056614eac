"""A folder of things that are slow to make. It is safe to share between processes and versions, or to delete."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OPSEM_CACHE_DIR") or Path(home, "opsem"))


@cache
def source_digest(*folders: Path) -> str:
    """It changes with any Python file under the folders."""
    files = [path for root in folders for path in sorted(root.rglob("*.py"))]
    return sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


def digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()[:40]


def write(path: Path, contents: bytes) -> None:
    """Other processes see all of the file or none."""
    folder().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    os.replace(file.name, path)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The key must hold all that the bytes depend on. A damaged file is made again."""
    name = digest(key)
    path = folder() / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == sha256(name.encode() + stored[32:]).digest():
            return stored[32:]
    made = make()
    with contextlib.suppress(OSError):  # a folder that cannot be written only costs time
        write(path, sha256(name.encode() + made).digest() + made)
    return made
