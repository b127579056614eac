"""What the manual says of a definition. The terminal, JSON and Markdown all give this one description."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opsem.manual import names
from opsem.spec import Claim, Definition, DefinitionError, Gradient, Operator
from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.display.statements import Case, Needed, signature, statement
from opsem.spec.display.typesetting import Formula
from opsem.spec.operators import is_listed
from opsem.spec.terms import Kind, subterms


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
    abbreviations: list[Formula]
    """Those of the requirements, if there are several cases. A single case shares its own with them."""
    cases: list[Case]
    proof: Verdict | None = None
    gradient: Description | None = None
    gradient_note: str = ""
    """Why an operator has no gradient."""
    uses: tuple[Description, ...] = ()


def describe(definition: Definition, name: str | None = None) -> Description:
    """This runs the prover."""
    whole, called = proved(definition)
    if isinstance(definition, Operator) and not isinstance(definition, Gradient):
        try:
            # The gradient of a whole network may take minutes to prove, so that is left to `opsem prove`.
            tell = stated if _is_network(definition) else proved
            gradient, also = tell(_gradient_of(definition), with_requirements=False)
            whole, called = replace(whole, gradient=gradient), [*called, *also]
        except DefinitionError as error:
            if definition.written_gradient():
                raise
            whole = replace(whole, gradient_note=str(error))
    uses: dict[Definition, Description] = {}
    for helper in called:  # grows as it goes
        if helper not in uses and helper is not definition:
            uses[helper], further = stated(helper)
            if is_listed(helper):  # it has its own page
                uses[helper] = replace(uses[helper], requirements=[], cases=[], abbreviations=[])
            else:
                called += further
    return replace(whole, name=name or whole.name, uses=tuple(uses.values()))


def _is_network(operator: Operator) -> bool:
    calls = [term.payload[0].definition for term in subterms(operator.trace().results) if term.kind is Kind.CALL]
    is_long = sum(isinstance(called, Operator) for called in calls) > 8 and not is_listed(operator)
    is_imported = type(operator) is not Operator  # naming its class would load the tester
    return is_imported or (is_long and not operator.written_gradient())


def _gradient_of(operator: Operator) -> Gradient:
    if not any(map(differentiable_inputs, operator.traces())):
        raise DefinitionError("None: the result varies with no float input.")
    if is_listed(operator) and not is_listed(operator.gradient):
        raise DefinitionError(f"None in the catalogue. ops.{operator.name}.gradient derives one, which is not proved.")
    return operator.gradient


def proved(definition: Definition, with_requirements: bool = True) -> tuple[Description, list[Definition]]:
    plain, called = stated(definition, with_requirements)
    if not isinstance(definition, Operator | Claim):
        return plain, called
    from opsem.proofs import prove  # Z3 takes long to load, and `opsem show` may not need it

    proof = prove(definition, raise_exception=False)
    goals = {goal.title: goal.status for goal in proof.goals}
    lemmas = proof.lemmas if isinstance(definition, Claim) else []  # an operator's are the prover's own business
    return replace(plain, proof=Verdict(proof.status, proof.scope, goals, proof.assumptions, lemmas)), called


def stated(definition: Definition, with_requirements: bool = True) -> tuple[Description, list[Definition]]:
    """What needs no proof, and the definitions that it mentions."""
    common, cases, called = statement(definition, with_requirements)
    name = next((name for name, known in names.theory().items() if known is definition), definition.name)
    heading = name, definition.noun, signature(definition), definition.doc
    return Description(*heading, common.requirements, common.abbreviations, cases), called
