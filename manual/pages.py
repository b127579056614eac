"""A description as blocks: the parts that `opsem show` and the pages share, and the index."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from opsem.manual import notation
from opsem.manual.blocks import Block, Folded, Heading, Lines, Link, Sentence, Table, code
from opsem.manual.description import Description, Verdict
from opsem.spec.display.statements import Case, Needed


def _needs(requirements: Iterable[Needed], word: str) -> list[tuple[str, str]]:
    return [(word + f"{needed.label}: " * bool(needed.label), needed.condition) for needed in requirements]


def _title(options: str) -> str:
    return options and f"With {options}:"


def _agreeing(entry: Description, rows: Callable[[Case], list[tuple[str, str]]]) -> list[Lines]:
    """Some lines of each case, once for all the cases that agree on them."""
    groups: dict[tuple[tuple[str, str], ...], list[Case]] = {}
    for case in entry.cases:
        groups.setdefault(tuple(rows(case)), []).append(case)
    return [Lines(shared, _title(_options_of(cases, entry.cases))) for shared, cases in groups.items()]


def outputs(entry: Description) -> list[Lines]:
    return _agreeing(entry, lambda case: [("", shape) for shape in case.shapes])


def _options_of(some: Sequence[Case], cases: Sequence[Case]) -> str:
    """What tells some cases from the others."""
    choices = {case.options: case.options.split(", ") for case in cases}
    shared = [option for option in choices[some[0].options] if all(option in choices[case.options] for case in some)]
    if sum(set(shared) <= set(options) for options in choices.values()) == len(some):
        return ", ".join(shared) if len(some) < len(cases) else ""
    return "; or ".join(case.options for case in some)


def requirements(entry: Description) -> Iterator[Block]:
    """Numbered. One that only some cases have says which."""
    rows = _needs(entry.requirements, "")
    for needed in dict.fromkeys(needed for case in entry.cases for needed in case.requirements):
        having = [case for case in entry.cases if needed in case.requirements]
        rows += _needs([needed], f"with {_options_of(having, entry.cases)}, ")
    yield Lines([(f"{number}. {lead}", condition) for number, (lead, condition) in enumerate(rows, 1)])


def formulas(entry: Description, word: str = "", most_open: int = 2) -> Iterator[Block]:
    """With a `word` to lead them, each case has its requirements too. Of many, all but the first are folded."""

    def rows(case: Case) -> list[tuple[str, str]]:
        before = [*_needs(case.requirements, word), *[("", shape) for shape in case.shapes]] if word else []
        stated = [("claim " * (word == "given "), line) for line in case.formula]
        where = [(f"  {'     ' if k else 'where'} ", line) for k, line in enumerate(case.abbreviations)]
        return [*before, *stated, *where]

    blocks = _agreeing(entry, rows)
    yield from blocks if len(blocks) <= most_open else (blocks[0], Folded("With other options", blocks[1:]))


def status(verdict: Verdict) -> str:
    return "Status: proved, for every size and rank." if verdict.scope == "all" else f"Status: {verdict.status}."


def proofs(entry: Description) -> Iterator[Block]:
    """Those of a definition and of its gradient."""
    found = [(each.name, each.proof) for each in (entry, entry.gradient) if each and each.proof]
    yield Heading("Proof", 2) if found else ""
    for name, verdict in found:
        details = [f"{outcome}: {title}" for title, outcome in verdict.goals.items()]
        details += [f"assumed: {assumption}" for assumption in verdict.assumptions]
        details += [f"lemmas: {', '.join(verdict.lemmas)}"] if verdict.lemmas else []
        yield Folded(f"{name}. {status(verdict)}", [code(details)])


def gradient(entry: Description) -> Iterator[Block]:
    if entry.gradient:
        yield from (Heading("Gradient", 2), code([entry.gradient.signature]))
        needs = f"It requires what {entry.name} does, and that dy has the result's shape. Each ∂x has the shape of x."
        yield f"{entry.gradient.doc} {needs}".lstrip()
        yield from formulas(entry.gradient, most_open=1)
    elif entry.kind == "operator":
        yield from (Heading("Gradient", 2), entry.gradient_note)


def in_brief(entry: Description) -> Iterator[Block]:
    """The whole statement of a definition or a theorem that is one of several on a page."""
    word = "given " if entry.kind == "theorem" else "requires "
    yield Lines([("", entry.signature), *_needs(entry.requirements, word)])
    yield from formulas(entry, word)


def merged(blocks: Iterable[Block]) -> list[Block]:
    """Empty blocks dropped, and neighbouring lines joined."""
    kept: list[Block] = []
    for block in blocks:
        if isinstance(block, Lines) and not block.title and kept and isinstance(kept[-1], Lines):
            kept[-1] = replace(kept[-1], rows=[*kept[-1].rows, *block.rows])
        elif block.rows if isinstance(block, Lines | Table) else block:
            kept.append(block)
    return kept


def section(title: str, blocks: Iterable[Block]) -> list[Block]:
    """Nothing, if it would be empty."""
    kept = merged(blocks)
    return [Heading(title, 2), *kept] if kept else []


def shown(entry: Description) -> list[Block]:
    """What `opsem show` prints."""
    is_theorem = entry.kind == "theorem"
    blocks = [code([entry.signature]), entry.doc, *section("Outputs", outputs(entry))]
    blocks += section("Hypotheses" if is_theorem else "Requirements", requirements(entry))
    blocks += [*section("Conclusion" if is_theorem else "Formula", formulas(entry)), *gradient(entry)]
    blocks += [Heading("Definitions used", 2)] if entry.uses else []
    for helper in entry.uses:
        blocks += [Heading(helper.name, 3), summary(helper.doc), *in_brief(helper)]
    for block in proofs(entry):
        blocks += [block.title, block] if isinstance(block, Folded) else [block]
    return merged(blocks)


def summary(doc: str) -> str:
    """The first sentence of a docstring, on one line."""
    return re.split(r"(?<=\.) ", " ".join(doc.split("\n\n")[0].split()))[0]


def index(entries: Mapping[str, Description]) -> Sequence[Block]:
    def outcome(entry: Description | None) -> str:
        return "none" if entry is None else entry.proof.status if entry.proof else "not tried"

    rows = [
        (Link(name, name), summary(entry.doc), outcome(entry), outcome(entry.gradient))
        for name, entry in sorted(entries.items())
    ]
    about = (
        "opsem writes each of these pages from one machine-checked definition of the operator, which is also the "
        "reference that kernels are tested against. The formulas share one "
    )
    table = Table(["Name", "Meaning", "Proof", "Gradient"], rows)
    return [Heading("Operators", 1), Sentence([about, notation.LINK, "."]), table, *notation.section()]
