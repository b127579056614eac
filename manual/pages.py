"""What each page says, and in what order."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from opsem.manual.blocks import Block, Heading, Lines, Link, Table, code
from opsem.manual.description import Description, Verdict
from opsem.spec.display.statements import Needed

_NOTATION = (
    "Σ(k < n if p) f adds up f over the k from 0 to n - 1 at which p holds. Below a shape, k ranges over its indices. "
    "Arithmetic on shapes and indices is entry by entry. ∂x is the gradient to x. |x| is the number of entries of x."
)


def _needs(requirements: Iterable[Needed], word: str = "") -> list[tuple[str, str]]:
    return [(word + f"{needed.label}: " * bool(needed.label), needed.condition) for needed in requirements]


def _where(abbreviations: Iterable[str]) -> list[tuple[str, str]]:
    return [(f"  {'     ' if k else 'where'} ", line) for k, line in enumerate(abbreviations)]


def statement(entry: Description, level: int) -> Iterator[Block]:
    is_theorem = entry.kind == "theorem"
    if entry.requirements:
        yield Heading("Hypotheses" if is_theorem else "Requirements", level)
        yield Lines([*_needs(entry.requirements), *_where(entry.abbreviations)])
    yield Heading("Conclusion" if is_theorem else "Formula", level)
    yield from _formulas(entry, "requires ")


def _formulas(entry: Description, word: str) -> Iterator[Block]:
    for k, case in enumerate(entry.cases):
        stated = [("claim " * (word == "given "), line) for line in case.formula]
        rows = [*_needs(case.requirements, word), *stated, *_where(case.abbreviations)]
        yield Lines(rows, case.options and f"With {case.options}:", is_minor=k > 0)


def _status(verdict: Verdict) -> str:
    return "Status: proved, for every size and rank." if verdict.scope == "all" else f"Status: {verdict.status}."


def proof(entry: Description, level: int) -> Iterator[Block]:
    if verdict := entry.proof:
        yield from (Heading("Proof", level), _status(verdict))
        yield code(f"{status}: {title}" for title, status in verdict.goals.items())
        yield code(f"assumed: {assumption}" for assumption in verdict.assumptions)
        yield code([f"lemmas: {', '.join(verdict.lemmas)}"] if verdict.lemmas else [])


def gradient(entry: Description) -> Iterator[Block]:
    if entry.gradient:
        yield from (Heading("Gradient", 2), code([entry.gradient.signature]))
        yield f"{entry.gradient.doc} It requires what {entry.name} does, and that dy has the result's shape.".lstrip()
        yield from (*statement(entry.gradient, 3), *proof(entry.gradient, 3))
    elif entry.kind == "operator":
        yield from (Heading("Gradient", 2), entry.gradient_note)


def in_brief(entry: Description, linked: Collection[str] = ()) -> Iterator[Block]:
    """A definition or a theorem as one of several on a page. `linked` names those that have their own."""
    word = "given " if entry.kind == "theorem" else "requires "
    yield Heading(Link(entry.name, f"{entry.name}.md") if entry.name in linked else entry.name, 3)
    yield entry.doc if entry.cases else summary(entry.doc)
    yield Lines([("", entry.signature), *_needs(entry.requirements, word), *_where(entry.abbreviations)])
    yield from _formulas(entry, word)
    yield _status(entry.proof) if entry.proof else ""


def merged(blocks: Iterable[Block]) -> list[Block]:
    """Empty blocks dropped, and neighbouring lines joined."""
    kept: list[Block] = []
    for block in blocks:
        if isinstance(block, Lines) and not block.title and kept and isinstance(kept[-1], Lines):
            kept[-1] = replace(kept[-1], rows=[*kept[-1].rows, *block.rows])
        elif block.rows if isinstance(block, Lines) else block:
            kept.append(block)
    return kept


def shown(entry: Description) -> list[Block]:
    """What `opsem show` prints."""
    blocks = [code([entry.signature]), entry.doc, *statement(entry, 2), *proof(entry, 2), *gradient(entry)]
    blocks += [Heading("Definitions used", 2)] if entry.uses else []
    return merged([*blocks, *[block for helper in entry.uses for block in in_brief(helper)]])


def summary(doc: str) -> str:
    """The first sentence of a docstring, on one line."""
    return re.split(r"(?<=\.) ", " ".join(doc.split("\n\n")[0].split()))[0]


def index(entries: Mapping[str, Description]) -> Sequence[Block]:
    def status(entry: Description | None) -> str:
        return "none" if entry is None else entry.proof.status if entry.proof else "not tried"

    rows = [
        (Link(name, f"{name}.md"), summary(entry.doc), status(entry), status(entry.gradient))
        for name, entry in sorted(entries.items())
    ]
    return [Heading("Operators", 1), _NOTATION, Table(["Name", "Meaning", "Proof", "Gradient"], rows)]
