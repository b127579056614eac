"""The pages of the theory: every definition and theorem that has no page of its own, with links to what uses it."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from opsem.manual import illustrations, notation, pages, pictures, worked
from opsem.manual.blocks import Block, Heading, Link, Picture, Sentence, code, listed, paragraphs
from opsem.manual.description import called_in, proved, stated
from opsem.spec import Claim, Definition, Gradient
from opsem.spec.display.docstrings import docstring
from opsem.spec.display.inlining import is_theory
from opsem.spec.display.typesetting import shown_name
from opsem.spec.terms import Kind, subterms

described = cache(proved)


@cache
def subjects(definition: Definition) -> frozenset[Definition]:
    """What its statement calls, and what the theory among that calls in turn. A gradient stands for its operator."""
    traces = definition.traces()
    terms = [term for trace in traces for term in (*trace.results, *[r.condition for r in trace.requirements])]
    called = {term.payload[0].definition for term in subterms(terms) if term.kind is Kind.CALL}
    further = [] if isinstance(definition, Claim) else [subjects(each) for each in called if is_theory(each)]
    return frozenset(each.of if isinstance(each, Gradient) else each for each in called).union(*further)


def tree(definition: Definition) -> list[Block]:
    drawn = pictures.tree(definition)
    return [Picture(f"pictures/trees.{definition.name}.svg", *drawn)] if drawn else []


def _users(lead: str, definition: Definition, candidates: Mapping[str, Definition]) -> Block:
    links = [Link(name, each) for name, each in sorted(candidates.items()) if definition in subjects(each)]
    return Sentence([lead, *listed(links), "."]) if links else ""


def _section(definition: Definition, is_own: bool) -> Iterator[Block]:
    """Only what the manual is about is proved, and not what that borrows."""
    entry = described(definition) if is_own else stated(definition)
    yield Heading(entry.name, 3, definition)
    yield from paragraphs(docstring(definition).prose)
    yield from pages.in_brief(entry)
    if example := worked.declared(definition):
        arguments = ", ".join(f"{name}={worked.written(value)}" for name, value in example[0].items())
        yield code([f"{entry.name}({arguments}) = {worked.written(example[1])}"], "For example:")
    yield pages.status(entry.proof) if entry.proof else ""
    yield from tree(definition)


def _with_helpers(own: Sequence[Definition], paged: Iterable[Definition]) -> list[Definition]:
    """Those, and all that they and the operators' pages call, so that every name has a place to link to."""
    found = dict.fromkeys(paged)
    count, pending = len(found), [*found, *own]
    for definition in pending:  # grows as it goes
        found[definition] = None
        called = called_in(stated(definition).formulas)
        pending += [helper for helper in called if helper not in found and helper not in pending]
    return list(found)[count:]


def _subject(definition: Definition, is_built_in: bool, is_own: bool) -> str:
    """Built-in definitions share a page with the theorems whose file has the same name."""
    if is_built_in:
        return definition.function.__module__.rpartition(".")[2]
    return "theory" if is_own or not definition.function.__module__.startswith("opsem.") else "built_in"


def theory_pages(
    own: Sequence[Definition], operators: Mapping[str, Definition], gradients: Sequence[Definition], is_built_in: bool
) -> dict[str, list[Block]]:
    """`operators` and `gradients` are on the operators' pages. This runs the prover."""
    grouped: dict[str, list[Definition]] = {}
    for definition in _with_helpers(own, [*operators.values(), *gradients]):
        grouped.setdefault(_subject(definition, is_built_in, definition in own), []).append(definition)
    theorems = {shown_name(each): each for each in own if isinstance(each, Claim)}
    found = {}
    for subject, members in sorted(grouped.items()):
        blocks: list[Block] = [Heading(subject.replace("_", " ").capitalize(), 1)]
        if is_built_in:
            blocks += paragraphs(sys.modules[members[0].function.__module__].__doc__ or "")
        blocks.append(Sentence(["The signs of the formulas are in the ", notation.LINK, "."]))
        blocks += illustrations.of(members) if is_built_in else []
        for noun in sorted({member.noun for member in members}):
            blocks.append(Heading(f"{noun.capitalize()}s", 2))
            for member in (member for member in members if member.noun == noun):
                blocks += _section(member, member in own)
                blocks += [_users("Used by ", member, operators), _users("Theorems: ", member, theorems)]
        found[subject] = pages.merged(blocks)
    return found
