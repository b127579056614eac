"""The parts of a page, laid out as plain text or as Markdown. All their text stays text."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from opsem.spec import Definition

type Target = Definition | str
"""What a link leads to: a definition, or the name of an operator or of a part of the index."""
type Addresses = Mapping[Target, str]
"""Where each target is, as seen from a page. A link to any other is plain text."""


@dataclass(frozen=True)
class Link:
    text: str
    target: Target


type Text = str | Link | Sequence[str | Link]


@dataclass(frozen=True)
class Heading:
    title: str
    level: int
    target: Target | None = None
    """What it is the place of."""


@dataclass(frozen=True)
class Sentence:
    """A paragraph with links."""

    parts: Sequence[str | Link]


@dataclass(frozen=True)
class Lines:
    rows: Sequence[tuple[str, str]]
    """The words that lead each line, and its formula or code."""
    title: str = ""
    language: str = "text"

    @property
    def text(self) -> str:
        return "\n".join(lead + line for lead, line in self.rows)


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[Text]]


@dataclass(frozen=True)
class Picture:
    path: str
    caption: str
    svg: str


@dataclass(frozen=True)
class Folded:
    """What a reader opens by its title."""

    title: str
    blocks: Sequence[Block]


type Block = Heading | str | Sentence | Lines | Table | Picture | Folded


def code(lines: Iterable[str], title: str = "", language: str = "text") -> Lines:
    return Lines([("", line) for line in lines], title, language)


def listed(links: Iterable[Link]) -> list[str | Link]:
    """With commas between them."""
    return [part for link in links for part in (", ", link)][1:]


def paragraphs(doc: str) -> Iterator[Block]:
    """A docstring. A paragraph that is laid out in lines, as a list or a doctest is, keeps them."""
    for paragraph in doc.split("\n\n"):
        is_laid_out = re.search(r"(?m)^(\s|[-*] |\d+\. |>>> |:\w)", paragraph)
        yield code(paragraph.splitlines()) if is_laid_out else paragraph


def opened(blocks: Iterable[Block]) -> Iterator[Block]:
    """With nothing folded."""
    for block in blocks:
        yield from opened(block.blocks) if isinstance(block, Folded) else [block]


def plain(blocks: Iterable[Block]) -> str:
    lines, depth = [], 0
    for previous, block in pairwise(["", *opened(blocks)]):
        if isinstance(block, Heading):
            depth = block.level - 1
            lines += ["", "  " * (depth - 1) + block.title]
            continue
        is_prose = not isinstance(block, Lines) or bool(block.title)
        text = f"{block.title}\n{block.text}".lstrip("\n") if isinstance(block, Lines) else str(block)
        lines += [""] * (is_prose and isinstance(previous, Lines) and depth > 0)
        lines.append(textwrap.indent(text, "  " * depth))
    return "\n".join(lines)


def escaped(text: str) -> str:
    """Prose that Markdown shows as it was written."""
    text = re.sub(r"[\\`*\[\]<>|&~${]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"(?m)^[ \t]*(\d+(?=[.)]\s)|(?=[-+#=]))", r"\1\\", re.sub(r"(?m)^[ \t]+", "", text))


def _inline(text: Text, addresses: Addresses) -> str:
    if isinstance(text, Link):
        words = _inline(text.text, addresses)
        return f"[{words}]({addresses[text.target]})" if text.target in addresses else words
    if isinstance(text, str):
        return " " * text.startswith(" ") + escaped(re.sub(r"\s+", " ", text))
    return "".join(_inline(part, addresses) for part in text)


def _markdown(block: Block, addresses: Addresses) -> str:
    match block:
        case Heading(title, level):
            return f"{'#' * level} {escaped(title)}"
        case Sentence(parts):
            return _inline(parts, addresses)
        case Lines(title=title, text=text, language=language):
            fence = "`" * max([3, *[len(run) + 1 for run in re.findall("`+", text)]])
            return f"{escaped(title)}\n\n{fence}{language}\n{text}\n{fence}".lstrip()
        case Table(head, rows):
            first, *rest = [f"| {' | '.join(_inline(cell, addresses) for cell in row)} |" for row in (head, *rows)]
            return "\n".join([first, "|" + "---|" * len(head), *rest])
        case Picture(path, caption):
            return f"{escaped(caption)}\n\n![A picture of this]({path})"
        case Folded(title, blocks):
            summary = html.escape(" ".join(title.split()), quote=False)
            return f"<details><summary>{summary}</summary>\n\n{markdown(blocks, addresses)}\n</details>"
    return escaped(str(block))


def markdown(blocks: Iterable[Block], addresses: Addresses) -> str:
    return "\n\n".join(_markdown(block, addresses) for block in blocks) + "\n"
