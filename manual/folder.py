"""Keeping a folder up to date without losing anything.

A checksum tells our own untouched files from all others. That of a page or a picture is on its last line, with the
name of its source. Those of a site's files are in one list beside them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote
from zlib import crc32

type Changes = dict[Path, bytes | None]
"""The new content of each file that is out of date, and None for each that should go."""

_STAMP = re.compile(rb"(.*)\n<!-- Written by `opsem docs` from (\S+)\. Do not edit\. \w+ -->\n", re.DOTALL)
_LIST = ".opsem-site.json"


def _stamped(text: bytes, source: str) -> bytes:
    return text + f"\n<!-- Written by `opsem docs` from {source}. Do not edit. {crc32(text):08x} -->\n".encode()


def _held(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and not path.is_symlink() else b""


def _own_pages(paths: Iterable[Path], source: str) -> dict[Path, bytes]:
    """Those that are just as we wrote them from this source, but for the line ends that git may give them."""
    held = {path: _held(path).replace(b"\r\n", b"\n") for path in sorted(paths)}
    return {
        path: text for path, text in held.items() if (m := _STAMP.fullmatch(text)) and text == _stamped(m[1], source)
    }


def _changes(ours: Mapping[Path, bytes], wanted: Mapping[Path, bytes], source: str) -> Changes:
    others = [str(path) for path in wanted if path not in ours and (path.exists() or path.is_symlink())]
    if others:
        raise FileExistsError(
            f"nothing was written, because these were edited, or were not written by opsem docs from {source}: "
            f"{', '.join(others)}. Move them, or choose another folder with --out"
        )
    return {path: wanted.get(path) for path in {**ours, **wanted} if ours.get(path) != wanted.get(path)}


def page_changes(folder: Path, pages: Mapping[str, str], source: str) -> Changes:
    source = quote(source).replace("--", "-%2D")  # a comment in SVG cannot hold two hyphens
    wanted = {folder / name: _stamped(text.encode(), source) for name, text in pages.items()}
    return _changes(_own_pages([*folder.glob("*.md"), *folder.glob("pictures/*.svg")], source), wanted, source)


def site_changes(folder: Path, files: Mapping[str, bytes], source: str) -> Changes:
    """A file that already has its new content counts as ours, so a run that was cut short can be repeated."""
    try:
        earlier = dict(json.loads(_held(folder / _LIST) or "{}").get("files", {}))
    except ValueError, AttributeError, TypeError:
        earlier = {}
    wanted = {folder / name: content for name, content in files.items()}
    names = {*files, *[name for name in earlier if (folder / name).resolve().is_relative_to(folder.resolve())]}
    held = {name: _held(folder / name) for name in sorted(names) if (folder / name).is_file()}
    ours = {
        folder / name: old for name, old in held.items() if old == files.get(name) or crc32(old) == earlier.get(name)
    }
    listed = {"format": "opsem-site", "version": 1, "files": {name: crc32(new) for name, new in files.items()}}
    record = json.dumps(listed, indent=1).encode()
    return _changes(ours, wanted, source) | ({} if record == _held(folder / _LIST) else {folder / _LIST: record})


def apply(changes: Changes) -> None:
    for path, content in changes.items():
        if content is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
