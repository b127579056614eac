"""What the manual says of a definition. The terminal, JSON and the pages all give this one description."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from opsem.spec import Claim, Definition, DefinitionError, Gradient, Operator
from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.display.statements import Case, Needed, signature, statement
from opsem.spec.display.typesetting import Formula, shown_name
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
    cases: list[Case]
    proof: Verdict | None = None
    gradient: Description | None = None
    gradient_note: str = ""
    """Why an operator has no gradient."""
    uses: tuple[Description, ...] = ()

    @property
    def formulas(self) -> list[Formula]:
        """Its own, without those of its gradient."""
        needs = [*self.requirements, *[needed for case in self.cases for needed in case.requirements]]
        lines = [line for case in self.cases for line in (*case.shapes, *case.formula, *case.abbreviations)]
        return [*[needed.condition for needed in needs], *lines]


def called_in(formulas: Iterable[Formula]) -> list[Definition]:
    return list(dict.fromkeys(called for line in formulas for called in line.calls.values()))


def helpers(entry: Description) -> list[Definition]:
    """All that its formulas and those of its gradient rest on, short of what an operator of the catalogue does."""
    found = called_in([*entry.formulas, *(entry.gradient.formulas if entry.gradient else [])])
    for helper in found:  # grows as it goes
        if not is_listed(helper):
            found += [further for further in called_in(stated(helper).formulas) if further not in found]
    return found


def describe(definition: Definition, name: str | None = None) -> Description:
    """This runs the prover."""
    whole = proved(definition)
    if isinstance(definition, Operator) and not isinstance(definition, Gradient):
        try:
            # The gradient of a whole network may take minutes to prove, so that is left to `opsem prove`.
            gradient = (stated if _is_network(definition) else proved)(_gradient_of(definition))
            cases = [replace(case, requirements=[], shapes=[]) for case in gradient.cases]  # they follow from ours
            whole = replace(whole, gradient=replace(gradient, requirements=[], cases=cases))
        except DefinitionError as error:
            if definition.written_gradient():
                raise
            whole = replace(whole, gradient_note=str(error))
    uses = [_mentioned(helper) for helper in helpers(whole) if helper is not definition]
    return replace(whole, name=name or whole.name, uses=tuple(uses))


def _mentioned(helper: Definition) -> Description:
    """An operator of the catalogue has its own page."""
    return replace(stated(helper), requirements=[], cases=[]) if is_listed(helper) else stated(helper)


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


def verdict(definition: Operator | Claim) -> Verdict:
    from opsem.proofs import prove  # Z3 takes long to load, and `opsem show` may not need it

    proof = prove(definition, raise_exception=False)
    goals = {goal.title: goal.status for goal in proof.goals}
    lemmas = proof.lemmas if isinstance(definition, Claim) else []  # an operator's are the prover's own business
    return Verdict(proof.status, proof.scope, goals, proof.assumptions, lemmas)


def proved(definition: Definition) -> Description:
    plain = stated(definition)
    return replace(plain, proof=verdict(definition)) if isinstance(definition, Operator | Claim) else plain


def stated(definition: Definition) -> Description:
    """What needs no proof."""
    heading = shown_name(definition), definition.noun, signature(definition), definition.doc
    return Description(*heading, *statement(definition))
