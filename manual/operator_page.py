"""What an operator's page says, in the order in which a porter needs it."""

import re
from collections.abc import Iterator, Sequence

from opsem.differential.bindings import LIBRARIES
from opsem.differential.bindings.spellings import SPELLINGS
from opsem.differential.traits import traits
from opsem.manual import caffe2, notation, pages, pictures, theory_pages, worked
from opsem.manual.blocks import Block, Folded, Heading, Lines, Link, Picture, Sentence, Table, Text, code, paragraphs
from opsem.manual.costs import cost
from opsem.manual.description import Description, called_in, helpers, stated
from opsem.reference.dtypes import VALUES, Takes, accepted_dtypes, dtype_name
from opsem.spec import Claim, Operator
from opsem.spec.display.docstrings import docstring
from opsem.spec.display.statements import result_names
from opsem.spec.display.typesetting import shown_name
from opsem.spec.operators import is_listed
from opsem.spec.parameters import Parameter
from opsem.spec.simplify import simplify

_DTYPES = {Takes.ANYTHING: "any dtype", Takes.NUMBERS: "floats or integers", Takes.FLOATS: "floats"}
_TYPES = {
    "Tensor": "a tensor of {}",
    "Tensors": "a list of tensors of {}",
    "Indices": "a tensor of integers",
    "Mask": "a tensor of booleans",
    "Shape": "a sequence of naturals",
    "Index": "a sequence of integers",
    "Row": "a sequence of reals",
    "Int": "an integer",
    "Nat": "an integer that is not negative",
    "Real": "a number",
    "Bool": "a boolean",
}


def _explained(head: list[str], rows: dict[str, str], meanings: dict[str, str]) -> Table:
    """With a column of meanings, if the docstring gives any."""
    if not meanings:
        return Table(head, list(rows.items()))
    return Table([head[0], "Meaning", head[1]], [(name, meanings.get(name, ""), kind) for name, kind in rows.items()])


def _inputs(operator: Operator) -> Table:
    dtypes = _DTYPES[max(map(accepted_dtypes, operator.traces()))]

    def takes(parameter: Parameter) -> str:
        kinds = [_TYPES.get(kind.name, f"a function {kind.name}").format(dtypes) for kind in [parameter.type] if kind]
        choices = " or ".join([*kinds, *map(repr, parameter.choices)])
        return choices + f"; {parameter.default!r} by default" * parameter.has_default

    rows = {parameter.name: takes(parameter) for parameter in operator.parameters}
    return _explained(["Input", "Takes"], rows, docstring(operator).inputs)


def _outputs(operator: Operator) -> Table:
    kinds: dict[str, dict[str, None]] = {}
    for trace in (operator.trace(), *operator.traces()):  # an option may choose the dtype
        for name, result in zip(result_names(trace), trace.results, strict=True):
            dtype = dtype_name(simplify(result, True)).replace(VALUES, "the dtype of the values")
            kinds.setdefault(name, {})[f"{'a list of tensors' if result.sort.is_seq else 'a tensor'} in {dtype}"] = None
    rows = {name: ", or ".join(each) for name, each in kinds.items()}
    return _explained(["Output", "Gives"], rows, docstring(operator).outputs)


def _legend(entry: Description) -> list[tuple[Text, str]]:
    """What a reader of its formulas would have to look up."""
    rows: list[tuple[Text, str]] = []
    for helper in called_in(entry.formulas):
        call = Link(shown_name(helper), helper), f"({', '.join(helper.signature.parameters)})"
        rows.append((call, pages.summary(helper.doc)))
    return [*rows, *notation.reminders(entry.formulas)]


def _example(name: str, example: worked.Example | None) -> Iterator[Block]:
    if example is None:
        yield "No small arguments were found at which it is defined, so there is no example, and no cost is derived."
    elif example.is_small:
        given = {**example.arguments, **example.results}
        yield code(f"{label} = {worked.written(value)}" for label, value in given.items())
        caption = "Lines lead to one output cell from the input cells that feed it. Linked cells share a colour."
        yield Picture(f"pictures/{name}.svg", caption, pictures.cells(example))
    else:
        yield "The requirements leave no call that is small enough to draw. These are the shapes of one:"
        yield code(f"{label}.shape = {array.shape}" for label, array in {**example.inputs, **example.results}.items())


def _cost(example: worked.Example) -> Iterator[Block]:
    spent = cost(example.call)
    yield Lines([("time:   ", f"O({spent.time})"), ("memory: ", f"O({spent.memory})")])
    notes = [
        "|x| is the number of elements of x. Memory counts the result, and each sum or maximum that is kept for reuse.",
        *spent.letters,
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
    rule = "In floats, each element must lie within a bound that is carried through the formula beside its value."
    rule += " A sum may be taken in any order." * any(each.folds for each in found)
    exact = " On small whole numbers, where no order of operations rounds, it must be exact."
    return rule + exact * all(each.is_polynomial for each in found)


def spellings(operator: Operator) -> Iterator[Block]:
    for key, library in LIBRARIES.items():
        spelling = SPELLINGS.get((operator.name, key))
        if spelling is None:
            yield f"{library.title} has no short way to write it."
            continue
        words = re.findall(r"\w+", spelling.code)
        fixed = [f"{p.name}={p.default!r}" for p in operator.parameters if p.keyword_only and p.name not in words]
        limits = "; ".join(filter(None, [spelling.narrowing, f"for {', '.join(fixed)}" * bool(fixed)]))
        lines = [*library.imports.splitlines(), "", *spelling.code.splitlines()]
        yield code(lines, f"{library.title} ({limits}):" if limits else f"{library.title}:", "python")


def _theorem(theorem: Claim) -> Block:
    entry = theory_pages.described(theorem)
    assert entry.proof
    where = Sentence([f"{pages.status(entry.proof)} See ", Link(entry.name, theorem), "."])
    return Folded(f"{entry.name}: {pages.summary(entry.doc)}", pages.merged([*pages.in_brief(entry), where]))


def _definitions(entry: Description) -> Iterator[Block]:
    """Those that have no page of their own beside this one."""
    for helper in helpers(entry):
        if not is_listed(helper):
            yield from (Heading(shown_name(helper), 3, helper), docstring(helper).prose)
            yield from pages.in_brief(stated(helper))
            yield from theory_pages.tree(helper)


def operator_page(entry: Description, operator: Operator, theorems: Sequence[Claim]) -> list[Block]:
    example, legend = worked.example(operator), _legend(entry)
    about = [theorem for theorem in theorems if operator in theory_pages.subjects(theorem)]
    more = [row for row in _legend(entry.gradient) if row not in legend] if entry.gradient else []
    rest = Sentence(["The other signs are in the ", notation.LINK, "."])
    blocks: list[Block] = [Heading(entry.name, 1), *paragraphs(docstring(operator).prose)]
    blocks += pages.section("Inputs", [code([entry.signature]), _inputs(operator)])
    blocks += pages.section("Outputs", [_outputs(operator), *pages.outputs(entry)])
    blocks += pages.section("Requirements", pages.requirements(entry))
    blocks += pages.section("Formula", [*pages.formulas(entry), Table(["In the formulas", "Meaning"], legend), rest])
    blocks += pages.section("Example", _example(entry.name, example))
    blocks += pages.section("In other libraries", spellings(operator) if is_listed(operator) else [])
    blocks += [*pages.gradient(entry), Table(["In the gradient", "Meaning"], more)]
    blocks += pages.section("Rounding", [_rounding(operator)])
    blocks += pages.section("Cost", _cost(example) if example else [])
    blocks += caffe2.differences(entry.name) if is_listed(operator) else []
    blocks += pages.section("Definitions used", _definitions(entry))
    blocks += pages.section("Theorems", map(_theorem, about))
    return pages.merged([*blocks, *pages.proofs(entry)])
