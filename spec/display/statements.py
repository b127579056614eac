"""A definition as the formulas that a reader is shown."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.definitions import Definition
from opsem.spec.display.abbreviations import abbreviated
from opsem.spec.display.tidying import Tidier
from opsem.spec.display.typesetting import Formula, equations, formula
from opsem.spec.gradients import Gradient
from opsem.spec.nesting import recursing
from opsem.spec.parameters import Parameter
from opsem.spec.simplify import simplify
from opsem.spec.terms import TRUE, Kind, Term, conjuncts, node, substitute, subterms
from opsem.spec.theorems import Claim
from opsem.spec.traces import Requirement, Trace


@dataclass(frozen=True)
class Needed:
    label: str
    condition: Formula


@dataclass(frozen=True)
class Case:
    """The formula for one choice of options, with the requirements that not every choice has."""

    options: str
    requirements: list[Needed]
    formula: list[Formula]
    abbreviations: list[Formula]
    shortens_requirements: bool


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
    name = "out" + "_" * any(parameter.name == "out" for parameter in definition.parameters)
    return [f"{name}{k}" for k in range(len(trace.results))] if trace.is_tuple else [name]


def _options(trace: Trace) -> str:
    varied = [parameter.name for parameter in trace.definition.parameters if parameter.choices]
    return ", ".join(f"{name}={trace.options[name]!r}" if name in trace.options else f"{name} given" for name in varied)


def _without_repeats(requirements: list[Requirement]) -> Iterator[Requirement]:
    """What a call requires has often been required already."""
    known: set[Term | frozenset[Term]] = set()
    for needed in requirements:
        parts = {frozenset(p.args) if p.kind is Kind.EQ else p for p in conjuncts(simplify(needed.condition, True))}
        if not parts <= known:
            known |= parts
            yield needed


def _tidied(trace: Trace, shared: dict[tuple[str, object], Term]) -> tuple[list[Requirement], list[Term]]:
    """Requirements and results, over variables that all of a definition's traces share."""
    same = {given: shared.setdefault((given.payload, given.sort), given) for given in trace.variables}
    stated = [replace(r, condition=substitute(r.condition, same)) for r in trace.requirements if not r.implicit]
    results = map(Tidier(r.condition for r in stated).tidy, [substitute(result, same) for result in trace.results])
    stated = stated if isinstance(trace.definition, Claim) else list(_without_repeats(stated))
    stated = [replace(needed, condition=Tidier().tidy(needed.condition)) for needed in stated]
    return [needed for needed in stated if needed.condition is not TRUE], list(results)


def _case(trace: Trace, needs: list[Requirement], results: list[Term], taken: list[str]) -> Case:
    short, named = abbreviated([*[needed.condition for needed in needs], *results], taken)
    taken = [*taken, *[name.payload for name in named]]
    # A requirement that was given no label has its own formula for one. That of a call starts with the callee's name.
    labels = [r.label if re.match(r"\w+: ", r.label) or r.label != repr(r.condition) else "" for r in needs]
    requirements = [Needed(label, formula(term, taken)) for label, term in zip(labels, short, strict=False)]
    lines = []
    for name, whole, result in zip(result_names(trace), results, short[len(needs) :], strict=False):
        if whole.sort.is_tensor and result.kind is not Kind.TENSOR:
            lines.append(formula(Tidier().tidy(node(Kind.SHAPE, whole)), taken, lead=f"{name}.shape = "))
        lines += [formula(result, taken)] if isinstance(trace.definition, Claim) else equations(name, result, taken)
    meanings = [line for name, term in named.items() for line in equations(name.payload, term, taken)]
    is_shortened = any(needed.condition is not term for needed, term in zip(needs, short, strict=False))
    return Case(_options(trace), requirements, lines, meanings, is_shortened)


def statement(definition: Definition, with_requirements: bool = True) -> tuple[Case, list[Case], list[Definition]]:
    """What every choice of options requires, the case of each choice, and the definitions that they mention."""
    shared: dict[tuple[str, object], Term] = {}
    tidied = {trace: _tidied(trace, shared) for trace in dict.fromkeys([definition.trace(), *definition.traces()])}
    tidied = {trace: (needs if with_requirements else [], results) for trace, (needs, results) in tidied.items()}
    roots = [term for needs, results in tidied.values() for term in (*[r.condition for r in needs], *results)]
    called = [term.payload[0].definition for term in subterms(roots) if term.kind is Kind.CALL]
    taken = [*[parameter.name for parameter in definition.parameters], *[helper.name for helper in called]]
    if len(tidied) == 1:
        only = _case(definition.trace(), *tidied[definition.trace()], taken)
        # A name is explained where it is first used. A theorem is one block, which ends with its names.
        is_early = only.shortens_requirements and not isinstance(definition, Claim)
        early, late = (only.abbreviations, []) if is_early else ([], only.abbreviations)
        common, cases = replace(only, abbreviations=early), [replace(only, requirements=[], abbreviations=late)]
    else:
        always = [r for r in tidied[definition.trace()][0] if all(r in needs for needs, _ in tidied.values())]
        common = _case(definition.trace(), always, [], taken)
        cases = [
            _case(trace, [needed for needed in needs if needed not in always], results, taken)
            for trace, (needs, results) in tidied.items()
        ]
    return common, cases, called


@recursing
def as_latex(definition: Definition) -> str:
    """For a notebook. Of several choices of options, it shows the default."""
    common, cases, _ = statement(definition)
    case = cases[0]
    needs = [needed.condition for needed in (*common.requirements, *case.requirements)]
    head = f"{definition.name}({', '.join(parameter.name for parameter in definition.parameters)})"
    parts = {
        definition.noun: [Formula.of(head, head)],
        "with": [Formula.of(case.options, case.options.replace(" given", r" \ne None"))] if case.options else [],
        "given" if isinstance(definition, Claim) else "requires": needs,
        "claims" if isinstance(definition, Claim) else "gives": case.formula,
        "where": [*common.abbreviations, *case.abbreviations],
    }
    rows = [
        rf"\text{{{'' if k else word}}} & \displaystyle {line.latex}"
        for word, lines in parts.items()
        for k, line in enumerate(lines)
    ]
    return r"$$\begin{array}{ll} " + r" \\[0.5em] ".join(rows) + r" \end{array}$$"
