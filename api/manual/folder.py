"""Keeping a folder of pages up to date without losing anything.

The last line of a page names its source and holds a checksum, which tells our own untouched pages from all others.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote
from zlib import crc32

_STAMP = re.compile(r"(.*)\n<!-- Written by `opsem docs` from (\S+)\. Do not edit\. \w+ -->\n", re.DOTALL)


def _stamped(text: str, source: str) -> str:
    return f"{text}\n<!-- Written by `opsem docs` from {source}. Do not edit. {crc32(text.encode()):08x} -->\n"


def _own_page(path: Path, source: str) -> str | None:
    """What the file holds, if it is just as we wrote it from this source."""
    held = path.read_text("utf-8", "replace") if path.is_file() and not path.is_symlink() else ""
    found = _STAMP.fullmatch(held)
    return held if found and held == _stamped(found[1], source) else None


def changes(folder: Path, pages: Mapping[str, str], source: str) -> dict[Path, str | None]:
    """The new text of each file that is out of date, and None for each page whose operator has gone."""
    source = quote(source)
    wanted = {folder / name: _stamped(text, source) for name, text in pages.items()}
    ours = {path: held for path in sorted(folder.glob("*.md")) if (held := _own_page(path, source))}
    others = [str(path) for path in wanted if path not in ours and (path.exists() or path.is_symlink())]
    if others:
        raise FileExistsError(
            f"nothing was written, because these were edited, or were not written by opsem docs from {source}: "
            f"{', '.join(others)}. Move them, or choose another folder with --out"
        )
    return {path: wanted.get(path) for path in {**ours, **wanted} if ours.get(path) != wanted.get(path)}


def apply(changes: Mapping[Path, str | None]) -> None:
    for path, text in changes.items():
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", newline="\n")
