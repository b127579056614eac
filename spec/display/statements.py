"""A definition as the formulas that a reader is shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.definitions import Definition
from opsem.spec.display.abbreviations import abbreviated
from opsem.spec.display.docstrings import docstring
from opsem.spec.display.inlining import inlined, unfolded
from opsem.spec.display.options import Choice, merged
from opsem.spec.display.tidying import Tidier
from opsem.spec.display.typesetting import Formula, equations, formula, shown_name
from opsem.spec.gradients import Gradient, Operator
from opsem.spec.nesting import recursing
from opsem.spec.parameters import Parameter
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT
from opsem.spec.terms import TRUE, Kind, Term, conjuncts, node, substitute, subterms, variable
from opsem.spec.theorems import Claim
from opsem.spec.traces import Requirement, Trace, body_of


@dataclass(frozen=True)
class Needed:
    label: str
    condition: Formula


@dataclass(frozen=True)
class Case:
    """The formula for some choices of options, with the requirements that not every choice has."""

    options: str
    requirements: list[Needed]
    shapes: list[Formula]
    """Those of an operator's results."""
    formula: list[Formula]
    abbreviations: list[Formula]
    """Those of the formula. A requirement or a shape ends with its own."""


def signature(definition: Definition) -> str:
    parts = [_parameter(parameter) for parameter in definition.parameters]
    positional = sum(not parameter.keyword_only for parameter in definition.parameters)
    if positional < len(parts):
        parts.insert(positional, "*")
    return f"{definition.name}({', '.join(parts)})"


def _parameter(parameter: Parameter) -> str:
    kinds = " | ".join([*([parameter.type.name] if parameter.type else []), *map(repr, parameter.choices)])
    default = f" = {parameter.default!r}" if parameter.has_default else ""
    return f"{parameter.name}: {kinds.replace('False | True', 'bool')}{default}"


def result_names(trace: Trace) -> list[str]:
    definition = trace.definition
    if isinstance(definition, Gradient):
        forward, ours = definition.forward(trace)
        return [f"∂{ours[given]}" for given in differentiable_inputs(forward)]
    if len(named := docstring(definition).outputs) == len(trace.results):
        return list(named)
    name = "out" + "_" * any(parameter.name == "out" for parameter in definition.parameters)
    return [f"{name}{k}" for k in range(len(trace.results))] if trace.is_tuple else [name]


def _head(definition: Definition) -> str:
    return f"{shown_name(definition)}({', '.join(parameter.name for parameter in definition.parameters)})"


def _without_repeats(requirements: list[Requirement]) -> Iterator[Requirement]:
    """What a call requires has often been required already."""
    known: set[Term | frozenset[Term]] = set()
    for needed in requirements:
        parts = {frozenset(p.args) if p.kind is Kind.EQ else p for p in conjuncts(simplify(needed.condition, True))}
        if not parts <= known:
            known |= parts
            yield needed


def _choice(trace: Trace, shared: dict[tuple[str, object], Term]) -> Choice:
    """Over variables that all of a definition's traces share."""
    definition = trace.definition
    same = {given: shared.setdefault((given.payload, given.sort), given) for given in trace.variables}
    # A requirement that was given no label has its own formula for one.
    stated = [
        Requirement(substitute(needed.condition, same), "" if needed.label == repr(needed.condition) else needed.label)
        for needed in trace.requirements
        if not needed.implicit
    ]
    results = [substitute(result, same) for result in trace.results]
    if not isinstance(definition, Claim):  # a theorem is about the very calls that it makes
        stated, results = list(_without_repeats(stated)), unfolded(results)
    varied = [parameter.name for parameter in definition.parameters if parameter.choices]
    options = {name: repr(trace.options[name]) if name in trace.options else "" for name in varied}
    is_plain = not isinstance(definition, Operator) and not trace.is_tuple and results[0].sort.is_scalar
    return Choice(options, [_head(definition)] if is_plain else result_names(trace), stated, results)


def tidied(requirements: Sequence[Requirement], results: Sequence[Term]) -> tuple[list[Requirement], list[Term]]:
    """Each requirement may rest on those before it, and goes if they settle it. The results rest on all."""
    tidier, shown = Tidier(), []
    for needed in requirements:
        if not tidier.sizes.are_same(needed.condition, TRUE):
            shown.append(replace(needed, condition=tidier.tidy(*inlined([needed.condition]))))
        tidier.assume(needed.condition)
    return [needed for needed in shown if needed.condition is not TRUE], list(map(tidier.tidy, inlined(results)))


def _meanings(named: dict[Term, Term], taken: Sequence[str]) -> list[Formula]:
    return [line for name, term in named.items() for line in equations(name.payload, term, taken)]


def _sentence(term: Term, taken: Sequence[str], lead: str = "") -> Formula:
    """A formula that stands alone: it ends with what its abbreviations mean."""
    (short,), named = abbreviated([term], taken)
    taken = [*taken, *[each.payload for each in named]]
    whole = Formula.of(lead, lead).followed_by("", formula(short, taken))
    for k, meaning in enumerate(_meanings(named, taken)):
        whole = whole.followed_by("; " if k else " where ", meaning)
    return whole


def _shapes(name: str, result: Term, position: str) -> dict[str, Term]:
    """The terms for a tensor's shape, or for a list's length and the shape of each of its tensors."""
    if result.sort.is_tensor:
        return {f"{name}.shape": node(Kind.SHAPE, result)}
    while result.kind is Kind.CALL:
        result = body_of(result)
    item = node(Kind.AT, result, variable(position, INT))
    return {f"{name}.len": node(Kind.LEN, result), f"{name}[{position}].shape": node(Kind.SHAPE, item)}


def _case(definition: Definition, choice: Choice) -> Case:
    is_operator = isinstance(definition, Operator)
    position = next(name for name in ("k", "m", "k_") if name not in definition.signature.parameters)
    pairs = zip(choice.names, choice.results, strict=True)
    shapes = {name: term for pair in pairs for name, term in _shapes(*pair, position).items()} if is_operator else {}
    requirements, terms = tidied(choice.requirements, [*choice.results, *shapes.values()])
    results, sizes = terms[: len(choice.results)], terms[len(choice.results) :]
    called = [term.payload[0].definition.name for term in subterms(terms) if term.kind is Kind.CALL]
    taken = [*[parameter.name for parameter in definition.parameters], *choice.names, *called]
    if isinstance(definition, Claim):
        short, named = abbreviated(conjuncts(*results) or results, taken)
    else:
        short, named = abbreviated(results, taken, choice.names if is_operator else ())
    inner = [*taken, *[name.payload for name in named]]
    lines = []
    if isinstance(definition, Claim):
        lines = [formula(part, inner) for part in short]
    else:
        for name, result in zip(choice.names, short, strict=True):
            is_own_name = result in named and result.payload == name
            group = equations(name, named.pop(result) if is_own_name else result, inner)
            lines += group[-1:] if is_operator else group  # an operator's shapes stand apart
    return Case(
        choice.label,
        [Needed(needed.label, _sentence(needed.condition, taken)) for needed in requirements],
        [_sentence(size, [*taken, position], f"{name} = ") for name, size in zip(shapes, sizes, strict=True)],
        lines,
        _meanings(named, inner),
    )


@lru_cache(maxsize=1 << 10)
@recursing
def statement(definition: Definition) -> tuple[list[Needed], list[Case]]:
    """What every choice of options requires, and the cases, the default first."""
    shared: dict[tuple[str, object], Term] = {}
    choices = [_choice(trace, shared) for trace in dict.fromkeys([definition.trace(), *definition.traces()])]
    cases = [_case(definition, choice) for choice in merged(choices)]
    always = [needed for needed in cases[0].requirements if all(needed in case.requirements for case in cases)]
    return always, [replace(case, requirements=[r for r in case.requirements if r not in always]) for case in cases]


def as_latex(definition: Definition) -> str:
    """For a notebook. Of several cases, it shows the default."""
    always, (case, *_) = statement(definition)
    needs = [needed.condition for needed in (*always, *case.requirements)]
    parts = {
        definition.noun: [Formula.of("", _head(definition))],
        "with": [Formula.of("", case.options.replace(" given", " is given"))] if case.options else [],
        "given" if isinstance(definition, Claim) else "requires": needs,
        "claims" if isinstance(definition, Claim) else "gives": [*case.shapes, *case.formula],
        "where": case.abbreviations,
    }
    rows = [
        rf"\text{{{'' if k else word}}} & \displaystyle {line.latex}"
        for word, lines in parts.items()
        for k, line in enumerate(lines)
    ]
    return r"$$\begin{array}{ll} " + r" \\[0.5em] ".join(rows) + r" \end{array}$$"
