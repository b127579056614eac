"""The parts of a page, laid out as plain text or as Markdown. All their text stays text."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Link:
    text: str
    target: str


@dataclass(frozen=True)
class Heading:
    title: str | Link
    level: int


@dataclass(frozen=True)
class Lines:
    rows: Sequence[tuple[str, str]]
    """The words that lead each line, and its formula or code."""
    title: str = ""
    is_minor: bool = False
    """Whether a site may fold it away."""

    @property
    def text(self) -> str:
        return "\n".join(lead + line for lead, line in self.rows)


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str | Link | Sequence[Link]]]


@dataclass(frozen=True)
class Picture:
    path: str
    caption: str
    svg: str


Block = Heading | str | Lines | Table | Picture


def code(lines: Iterable[str]) -> Lines:
    return Lines([("", line) for line in lines])


def paragraphs(doc: str) -> Iterator[Block]:
    """A docstring. A paragraph that is laid out in lines, as a list or a doctest is, keeps them."""
    for paragraph in doc.split("\n\n"):
        is_laid_out = re.search(r"(?m)^(\s|[-*] |\d+\. |>>> |:\w)", paragraph)
        yield code(paragraph.splitlines()) if is_laid_out else paragraph


def plain(blocks: Iterable[Block]) -> str:
    lines, depth = [], 0
    for previous, block in pairwise(["", *blocks]):
        if isinstance(block, Heading):
            depth = block.level - 1
            lines += ["", "  " * (depth - 1) + str(block.title)]
            continue
        is_prose = not isinstance(block, Lines) or bool(block.title)
        text = f"{block.title}\n{block.text}".lstrip("\n") if isinstance(block, Lines) else str(block)
        lines += [""] * (is_prose and isinstance(previous, Lines) and depth > 0)
        lines.append(textwrap.indent(text, "  " * depth))
    return "\n".join(lines)


def _escaped(text: str) -> str:
    """Prose that Markdown shows as it was written."""
    text = re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"(?m)^[ \t]*(\d+(?=[.)]\s)|(?=[-+#=]))", r"\1\\", re.sub(r"(?m)^[ \t]+", "", text))


def _inline(part: str | Link | Sequence[Link]) -> str:
    if isinstance(part, Link):
        return f"[{_inline(part.text)}]({part.target})"
    return _escaped(" ".join(part.split())) if isinstance(part, str) else ", ".join(map(_inline, part))


def markdown(block: Block) -> str:
    match block:
        case Heading(title, level):
            return f"{'#' * level} {_inline(title)}"
        case Lines(title=title, text=text):
            fence = "`" * max([3, *[len(run) + 1 for run in re.findall("`+", text)]])
            return f"{_escaped(title)}\n\n{fence}text\n{text}\n{fence}".lstrip()
        case Table(head, rows):
            first, *rest = [f"| {' | '.join(map(_inline, row))} |" for row in (head, *rows)]
            return "\n".join([first, "|" + "---|" * len(head), *rest])
        case Picture(path, caption):
            return f"{_escaped(caption)}\n\n![A picture of this]({path})"
    return _escaped(str(block))
