"""A description laid out as plain text, or as Markdown."""

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from opsem.manual.description import Description, Verdict
from opsem.spec.statements import Needed


@dataclass(frozen=True)
class _Heading:
    text: str
    level: int


_Block = _Heading | str | list[str]
"""A heading, a paragraph, or the lines of a formula."""


def _needs(requirements: list[Needed]) -> list[str]:
    return [f"{needed.label}: {needed.condition}" if needed.label else needed.condition for needed in requirements]


def _where(abbreviations: list[str]) -> list[str]:
    return [f"  {'     ' if k else 'where'} {line}" for k, line in enumerate(abbreviations)]


def _statement(entry: Description, level: int) -> Iterator[_Block]:
    is_theorem = entry.kind == "theorem"
    if entry.requirements:
        yield from (_Heading("Hypotheses" if is_theorem else "Requirements", level), _needs(entry.requirements))
        yield _where(entry.abbreviations)
    yield _Heading("Conclusion" if is_theorem else "Formula", level)
    yield from _formulas(entry)
    if entry.proof:
        yield _Heading("Proof", level)
        yield from _verdict(entry.proof)


def _formulas(entry: Description) -> Iterator[_Block]:
    for case in entry.cases:
        if case.options:
            yield f"With {case.options}:"
        yield [*[f"requires {line}" for line in _needs(case.requirements)], *case.formula]
        yield _where(case.abbreviations)


def _verdict(proof: Verdict) -> Iterator[_Block]:
    yield "Status: proved, for every size and rank." if proof.scope == "all" else f"Status: {proof.status}."
    yield [
        *[f"{status}: {title}" for title, status in proof.goals.items()],
        *[f"assumed: {assumption}" for assumption in proof.assumptions],
        *([f"lemmas: {', '.join(proof.lemmas)}"] if proof.lemmas else []),
    ]


def _blocks(entry: Description) -> Iterator[_Block]:
    yield from ([entry.signature], entry.doc)
    yield from _statement(entry, 2)
    if entry.gradient:
        gradient = entry.gradient
        yield from (_Heading("Gradient", 2), [gradient.signature])
        yield f"{gradient.doc} It requires what {entry.name} does, and that dy has the result's shape.".lstrip()
        yield from _statement(gradient, 3)
    elif entry.kind == "operator":
        yield from (_Heading("Gradient", 2), entry.gradient_note)
    if entry.uses:
        yield _Heading("Definitions used", 2)
    for helper in entry.uses:
        yield from (_Heading(helper.name, 3), helper.doc)
        yield [helper.signature, *[f"requires {line}" for line in _needs(helper.requirements)]]
        yield from (_where(helper.abbreviations), *_formulas(helper))


def _merged(entry: Description) -> list[_Block]:
    """Empty blocks dropped, and neighbouring formulas joined."""
    blocks: list[_Block] = []
    for block in filter(None, _blocks(entry)):
        if isinstance(block, list) and blocks and isinstance(blocks[-1], list):
            blocks[-1] = [*blocks[-1], *block]
        else:
            blocks.append(block)
    return blocks


def plain(entry: Description) -> str:
    lines, depth = [], 0
    for previous, block in pairwise(["", *_merged(entry)]):
        if isinstance(block, _Heading):
            depth = block.level - 1
            lines += ["", "  " * (depth - 1) + block.text]
        else:
            lines += [""] * (isinstance(block, str) and isinstance(previous, list) and depth > 0)
            lines.append(textwrap.indent(block if isinstance(block, str) else "\n".join(block), "  " * depth))
    return "\n".join(lines)


def _escaped(text: str) -> str:
    """Prose that Markdown shows as it was written."""
    text = re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"(?m)^[ \t]*(\d+(?=[.)]\s)|(?=[-+#=]))", r"\1\\", re.sub(r"(?m)^[ \t]+", "", text))


def _fenced(lines: list[str]) -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *[len(run) + 1 for run in re.findall("`+", text)]])
    return f"{fence}text\n{text}\n{fence}"


def markdown(entry: Description, linked: Collection[str]) -> str:
    """`linked` names the other pages."""
    parts = [f"# {_escaped(entry.name)}"]
    for block in _merged(entry):
        if isinstance(block, _Heading):
            title = _escaped(block.text)
            is_link = block.level == 3 and block.text in linked
            parts.append(f"{'#' * block.level} {f'[{title}]({block.text}.md)' if is_link else title}")
        else:
            parts.append(_escaped(block) if isinstance(block, str) else _fenced(block))
    return "\n\n".join(parts) + "\n"


def summary(doc: str) -> str:
    """The first sentence of a docstring, on one line."""
    return re.split(r"(?<=\.) ", " ".join(doc.split("\n\n")[0].split()))[0]


def index(entries: Mapping[str, Description]) -> str:
    def status(entry: Description | None) -> str:
        return entry.proof.status if entry and entry.proof else "none"

    rows = [
        f"| [{_escaped(name)}]({name}.md) | {_escaped(summary(e.doc))} | {status(e)} | {status(e.gradient)} |"
        for name, e in sorted(entries.items())
    ]
    notation = (
        "`Σ(k < n if p) f` adds up `f` over the `k` from 0 to `n - 1` at which `p` holds. Below a shape, `k` ranges "
        "over its indices.\nArithmetic on shapes and indices is entry by entry. `∂x` is the gradient to `x`."
    )
    return "\n".join(
        ["# Operators", "", notation, "", "| Name | Meaning | Proof | Gradient |", "|---|---|---|---|", *rows, ""]
    )
