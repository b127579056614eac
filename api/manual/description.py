"""What the manual says of a definition. The terminal, JSON and Markdown all give this one description."""

from __future__ import annotations

from dataclasses import dataclass, replace

import opsem
from opsem import names
from opsem.manual.formulas import Tidier, abbreviated
from opsem.spec import Claim, Definition, DefinitionError, Gradient, Operator
from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.parameters import Parameter
from opsem.spec.printing import equations, formula
from opsem.spec.terms import TRUE, Kind, Term, node, substitute, subterms
from opsem.spec.traces import Requirement, Trace


@dataclass(frozen=True)
class Needed:
    label: str
    condition: str


@dataclass(frozen=True)
class Case:
    """The formula for one choice of options, with the requirements that not every choice has."""

    options: str
    requirements: list[Needed]
    formula: list[str]
    abbreviations: list[str]


@dataclass(frozen=True)
class Verdict:
    status: str
    scope: str
    goals: dict[str, str]
    assumptions: list[str]
    lemmas: list[str]


@dataclass(frozen=True)
class Description:
    name: str
    kind: str
    signature: str
    doc: str
    requirements: list[Needed]
    abbreviations: list[str]
    """Those of the requirements, if there are several cases. A single case shares its own with them."""
    cases: list[Case]
    proof: Verdict | None = None
    gradient: Description | None = None
    gradient_note: str = ""
    """Why an operator has no gradient."""
    uses: tuple[Description, ...] = ()


def describe(definition: Definition, name: str | None = None) -> Description:
    """This runs the prover."""
    whole, called = _proved(definition)
    if isinstance(definition, Operator) and not isinstance(definition, Gradient):
        try:
            gradient, also = _proved(_gradient_of(definition), with_requirements=False)
            whole, called = replace(whole, gradient=gradient), [*called, *also]
        except DefinitionError as error:
            if definition.written_gradient():
                raise
            whole = replace(whole, gradient_note=str(error))
    uses: dict[Definition, Description] = {}
    for helper in called:  # grows as it goes
        if helper not in uses and helper is not definition:
            uses[helper], further = _stated(helper)
            if isinstance(helper, Operator) and helper in names.catalogue().values():  # it has its own page
                uses[helper] = replace(uses[helper], requirements=[], cases=[], abbreviations=[])
            else:
                called += further
    return replace(whole, name=name or whole.name, uses=tuple(uses.values()))


def _gradient_of(operator: Operator) -> Gradient:
    if not any(map(differentiable_inputs, operator.traces())):
        raise DefinitionError("None: the result varies with no float input.")
    return operator.gradient


def _proved(definition: Definition, with_requirements: bool = True) -> tuple[Description, list[Definition]]:
    stated, called = _stated(definition, with_requirements)
    if not isinstance(definition, Operator | Claim):
        return stated, called
    proof = opsem.prove(definition, raise_exception=False)
    goals = {goal.title: goal.status for goal in proof.goals}
    lemmas = proof.lemmas if isinstance(definition, Claim) else []  # an operator's are the prover's own business
    return replace(stated, proof=Verdict(proof.status, proof.scope, goals, proof.assumptions, lemmas)), called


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


def _result_names(trace: Trace) -> list[str]:
    definition = trace.definition
    if isinstance(definition, Gradient):
        forward, ours = definition.forward(trace)
        return [f"∂{ours[given]}" for given in differentiable_inputs(forward)]
    name = "out" + "_" * any(parameter.name == "out" for parameter in definition.parameters)
    return [f"{name}{k}" for k in range(len(trace.results))] if trace.is_tuple else [name]


def _options(trace: Trace) -> str:
    varied = [parameter.name for parameter in trace.definition.parameters if parameter.choices]
    return ", ".join(f"{name}={trace.options[name]!r}" if name in trace.options else f"{name} given" for name in varied)


def _tidied(trace: Trace, shared: dict[tuple[str, object], Term]) -> tuple[list[Requirement], list[Term]]:
    """Requirements and results, over variables that all of a definition's traces share."""
    same = {given: shared.setdefault((given.payload, given.sort), given) for given in trace.variables}
    stated = [replace(r, condition=substitute(r.condition, same)) for r in trace.requirements if not r.implicit]
    results = map(Tidier(r.condition for r in stated).tidy, [substitute(result, same) for result in trace.results])
    stated = [replace(needed, condition=Tidier().tidy(needed.condition)) for needed in stated]
    return [needed for needed in stated if needed.condition is not TRUE], list(results)


def _case(trace: Trace, needs: list[Requirement], results: list[Term], taken: list[str]) -> Case:
    short, named = abbreviated([*[needed.condition for needed in needs], *results], taken)
    taken = [*taken, *[name.payload for name in named]]
    # A requirement that was given no label has its own formula for one.
    labels = ["" if needed.label == formula(needed.condition) else needed.label for needed in needs]
    requirements = [Needed(label, formula(term, taken)) for label, term in zip(labels, short, strict=False)]
    lines = []
    for name, whole, result in zip(_result_names(trace), results, short[len(needs) :], strict=False):
        if whole.sort.is_tensor and result.kind is not Kind.TENSOR:
            lines.append(f"{name}.shape = {formula(Tidier().tidy(node(Kind.SHAPE, whole)), taken)}")
        lines += [formula(result, taken)] if isinstance(trace.definition, Claim) else equations(name, result, taken)
    meanings = [line for name, term in named.items() for line in equations(name.payload, term, taken)]
    return Case(_options(trace), requirements, lines, meanings)


def _stated(definition: Definition, with_requirements: bool = True) -> tuple[Description, list[Definition]]:
    """What needs no proof, and the definitions that it mentions."""
    shared: dict[tuple[str, object], Term] = {}
    tidied = {trace: _tidied(trace, shared) for trace in dict.fromkeys([definition.trace(), *definition.traces()])}
    tidied = {trace: (needs if with_requirements else [], results) for trace, (needs, results) in tidied.items()}
    roots = [term for needs, results in tidied.values() for term in (*[r.condition for r in needs], *results)]
    called = [term.payload[0].definition for term in subterms(roots) if term.kind is Kind.CALL]
    taken = [*[parameter.name for parameter in definition.parameters], *[helper.name for helper in called]]
    if len(tidied) == 1:
        only = _case(definition.trace(), *tidied[definition.trace()], taken)
        common, cases = replace(only, abbreviations=[]), [replace(only, requirements=[])]
    else:
        always = [r for r in tidied[definition.trace()][0] if all(r in needs for needs, _ in tidied.values())]
        common = _case(definition.trace(), always, [], taken)
        cases = [
            _case(trace, [needed for needed in needs if needed not in always], results, taken)
            for trace, (needs, results) in tidied.items()
        ]
    name = next((name for name, known in names.theory().items() if known is definition), definition.name)
    heading = name, definition.noun, signature(definition), definition.doc
    return Description(*heading, common.requirements, common.abbreviations, cases), called
