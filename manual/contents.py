"""The whole manual of some definitions: a page for each operator, an index, and the theory."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache

from opsem.differential.bindings import LIBRARIES
from opsem.differential.bindings.spellings import SPELLINGS
from opsem.differential.traits import traits
from opsem.manual import caffe2, names, pages, pictures, worked
from opsem.manual.blocks import Block, Heading, Lines, Picture, Table, code, paragraphs
from opsem.manual.costs import cost
from opsem.manual.description import Description, proved
from opsem.reference.dtypes import VALUES, Takes, accepted_dtypes, dtype_name
from opsem.spec import Claim, Definition, Gradient, Operator
from opsem.spec.display.docstrings import docstring
from opsem.spec.operators import is_listed
from opsem.spec.parameters import Parameter
from opsem.spec.simplify import simplify
from opsem.spec.terms import Kind, subterms

_DTYPES = {Takes.ANYTHING: "any dtype", Takes.NUMBERS: "floats or integers", Takes.FLOATS: "floats"}
_TYPES = {
    "Tensor": "a tensor of {}",
    "Tensors": "a list of tensors of {}",
    "Indices": "a tensor of integers",
    "Mask": "a tensor of truths",
    "Shape": "a sequence of naturals",
    "Index": "a sequence of integers",
    "Row": "a sequence of reals",
    "Int": "an integer",
    "Nat": "an integer that is not negative",
    "Real": "a number",
    "Bool": "a truth",
}


def _inputs(operator: Operator) -> Iterator[Block]:
    dtypes = _DTYPES[max(map(accepted_dtypes, operator.traces()))]

    def takes(parameter: Parameter) -> str:
        kinds = [_TYPES.get(kind.name, f"a function {kind.name}").format(dtypes) for kind in [parameter.type] if kind]
        choices = " or ".join([*kinds, *map(repr, parameter.choices)])
        return choices + f"; {parameter.default!r} by default" * parameter.has_default

    given = [
        dtype_name(simplify(result, True)).replace(VALUES, "that of the values") for result in operator.trace().results
    ]
    yield Heading("Inputs", 2)
    yield Table(["Parameter", "Takes"], [(parameter.name, takes(parameter)) for parameter in operator.parameters])
    if len({*given}) > 1:
        yield f"The dtypes of the results are, in order: {'; '.join(given)}."
    else:
        yield f"The dtype of {'each' if given[1:] else 'the'} result is {given[0]}."


def _example(name: str, operator: Operator) -> Iterator[Block]:
    yield Heading("Example", 2)
    example = worked.example(operator)
    if example is None:
        yield "No small arguments were found at which it is defined, so there is no example, and no cost is derived."
        return
    if example.is_small:
        given = {**example.arguments, **example.results}
        yield code(f"{label} = {worked.written(value)}" for label, value in given.items())
        caption = "Lines lead to one output cell from the input cells that feed it. Linked cells share a colour."
        yield Picture(f"pictures/{name}.svg", caption, pictures.cells(example))
    else:
        yield "The requirements leave no call that is small enough to draw. These are the shapes of one:"
        yield code(f"{label}.shape = {array.shape}" for label, array in {**example.inputs, **example.results}.items())
    spent = cost(example.call)
    yield Heading("Cost", 2)
    yield Lines([("time:   ", f"O({spent.time})"), ("memory: ", f"O({spent.memory})")])
    notes = [
        "|x| is the number of entries of x. Memory counts the result, and each sum or maximum that is kept for reuse.",
        "Sorting or searching may add a logarithmic factor to the time." * spent.sorts,
        f"This is with {', '.join(spent.given)}." * bool(spent.given),
    ]
    yield " ".join(filter(None, notes))


def _rounding(operator: Operator) -> str:
    found = [traits(trace) for trace in operator.traces()]
    if all(each.moves for each in found):
        return "It only moves or selects data, so a kernel must give every bit."
    if all(each.is_ordered for each in found):
        return "The definition says where each rounding is, so a kernel must give every bit."
    if not any(each.rounds for each in found):
        return "Nothing is rounded, so a kernel must give the very values."
    rule = "In floats, each entry must lie within a bound that is carried through the formula beside its value."
    rule += " A sum may be taken in any order." * any(each.folds for each in found)
    exact = " On small whole numbers, where no order of operations rounds, it must be exact."
    return rule + exact * all(each.is_polynomial for each in found)


def _elsewhere(name: str) -> Iterator[Block]:
    yield Heading("In other libraries", 2)
    for key, library in LIBRARIES.items():
        spelling = SPELLINGS.get((name, key))
        if spelling is None:
            yield f"{library.title} has no short way to write it."
        else:
            narrowing = f" ({spelling.narrowing})" if spelling.narrowing else ""
            yield Lines(code(spelling.code.splitlines()).rows, f"{library.title}{narrowing}:")
    yield from caffe2.differences(name)


@cache
def _subjects(theorem: Claim) -> frozenset[Definition]:
    """The operators that a theorem's statement mentions, themselves or by their gradients."""
    stated = [trace.meaning(0) for trace in theorem.traces()]
    called = [term.payload[0].definition for term in subterms(stated) if term.kind is Kind.CALL]
    return frozenset(each.of if isinstance(each, Gradient) else each for each in called)


def _tree(definition: Definition) -> list[Block]:
    drawn = pictures.tree(definition)
    return [Picture(f"pictures/trees.{definition.name}.svg", *drawn)] if drawn else []


def operator_page(
    entry: Description, operator: Operator, theorems: Sequence[Claim], linked: Collection[str]
) -> list[Block]:
    """`linked` names the operators that have pages beside this one."""
    blocks: list[Block] = [Heading(entry.name, 1), code([entry.signature]), *paragraphs(docstring(operator).prose)]
    blocks += _inputs(operator)
    blocks += [*pages.statement(entry, 2), *_example(entry.name, operator), Heading("Rounding", 2), _rounding(operator)]
    blocks += [*pages.proof(entry, 2), *pages.gradient(entry)]
    if about := [theorem for theorem in theorems if operator in _subjects(theorem)]:
        blocks += [Heading("Theorems", 2), *[block for theorem in about for block in section(theorem)]]
    if is_listed(operator):
        blocks += _elsewhere(entry.name)
    blocks += [Heading("Definitions used", 2)] if entry.uses else []
    for helper in entry.uses:
        blocks += pages.in_brief(helper, linked)
        known = names.theory().get(helper.name)
        blocks += _tree(known) if known and known.doc == helper.doc else []
    return pages.merged(blocks)


@cache
def section(definition: Definition) -> list[Block]:
    """A theorem or a definition of the theory. This runs the prover."""
    return [*pages.in_brief(proved(definition)[0]), *_tree(definition)]


def theory_pages(definitions: Sequence[Definition], is_built_in: bool) -> Mapping[str, list[Block]]:
    """Built-in definitions share a page with the theorems whose file has the same name."""
    subjects: dict[str, list[Definition]] = {}
    for definition in definitions:
        subject = definition.function.__module__.rpartition(".")[2] if is_built_in else "theory"
        subjects.setdefault(subject, []).append(definition)
    found = {}
    for subject, members in sorted(subjects.items()):
        blocks: list[Block] = [Heading(subject.replace("_", " ").capitalize(), 1)]
        blocks += [sys.modules[members[0].function.__module__].__doc__ or ""] * is_built_in
        for noun in dict.fromkeys(member.noun for member in members):
            blocks.append(Heading(f"{noun.capitalize()}s", 2))
            blocks += [block for member in members if member.noun == noun for block in section(member)]
        found[subject] = pages.merged(blocks)
    return found
