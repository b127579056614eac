"""What `prove` returns, and how it reads."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from opsem.proofs.core.exact import Interpreter, Lazy, size
from opsem.proofs.core.lines import ADJOINT, CONCLUSION, Line, Role
from opsem.proofs.core.numbers import TooLarge
from opsem.proofs.core.trials import DEFINED, Example, Fault
from opsem.proofs.core.verdicts import Status, Verdict, worst
from opsem.proofs.deciding import Outcome
from opsem.spec import Claim, Gradient
from opsem.spec.conditions import Topic
from opsem.spec.sorts import BOOL, INDEX, INT, REAL, Sort
from opsem.spec.terms import FALSE, Kind, Term, apply, const, node
from opsem.spec.work import at_most, own_budget, work_left

SATISFIABLE = "the requirements can be met"
_NO_KINK = "no kink: no two reals that it compares are just crossing or touching, nor is one that it casts just whole"
_MOST_BUILT, _MOST_LISTED = 100_000, 64
"""The elements of a tensor that a counterexample holds, and that its text shows."""
_MOST_ASSUMPTIONS, _KEPT_TEXT = 5, 55
_STEPS = 200_000
_DTYPES = {REAL: np.float64, INT: np.int64, BOOL: np.bool_}


@dataclass(frozen=True)
class Goal:
    title: str
    status: str


@dataclass(frozen=True, repr=False)
class Proof:
    name: str
    status: Status
    seconds: float
    variables: list[str]
    hypotheses: list[str]
    assumptions: list[str]
    """Where a gradient's law is claimed: the operator is defined there, and has no kink."""
    conclusion: str
    goals: list[Goal]
    lemmas: list[str]
    tested: int
    """At how many inputs the claim was run on numbers, and held."""
    counterexample: dict[str, Any] | None = None
    """The arguments, by name, at which the claim is false."""
    finding: list[str] = field(default_factory=list)
    """Lines that say what is false or stuck."""

    @property
    def scope(self) -> str:
        return "all" if self.status == "proved" else "none"

    def __bool__(self) -> bool:
        return self.status == "proved"

    def __str__(self) -> str:
        status = "proved for every rank and size" if self else self.status
        sections = {
            "for all": [", ".join(self.variables)] if self.variables else [],
            "given": self.hypotheses,
            "assuming": self.assumptions,
            "claim": [self.conclusion],
            "goals": [f"{goal.title}: {goal.status}" for goal in self.goals],
            "lemmas": [", ".join(self.lemmas)] if self.lemmas else [],
            "tested": [f"at {self.tested} inputs" if self.tested else "at no input: none could be run"] if self else [],
        }
        rows = [f"  {'' if k else head:9}{text}" for head, texts in sections.items() for k, text in enumerate(texts)]
        return "\n".join([f"{self.name}: {status}", *rows, *[f"  {line}" for line in self.finding]])

    __repr__ = __str__


@dataclass(frozen=True)
class LargeTensor:
    """Stands in a counterexample for a tensor that is too large to build. Indexing gives one element."""

    shape: tuple[int, ...]
    entries: Lazy = field(repr=False)

    def __getitem__(self, index: tuple[int, ...]) -> Any:
        return _plain(self.entries[index], REAL)


def _shape(value: Lazy) -> tuple[int, ...]:
    return value.extent if isinstance(value.extent, tuple) else (value.extent,)


def _float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return np.inf if value > 0 else -np.inf


def _plain(value: Any, sort: Sort) -> Any:
    """An exact value as `evaluate` takes it."""
    if not isinstance(value, Lazy):
        return _float(getattr(value, "mid", value)) if sort is REAL else value
    if sort is INDEX or sort.element.parts:
        return (tuple if sort is INDEX else list)(_plain(item, sort.element) for item in value)
    shape = _shape(value)
    if size(shape) <= _MOST_BUILT:
        with suppress(OverflowError, ValueError):  # an element or an axis is beyond int64
            return np.array([_plain(item, sort.element) for item in value], _DTYPES[sort.element]).reshape(shape)
    return LargeTensor(shape, value)


def _shown(value: Any, sort: Sort) -> str:
    if isinstance(value, Fraction):
        return str(value)
    if isinstance(value, Lazy) and sort is not INDEX and not sort.element.parts:
        count = size(value.extent)
        if not 0 < count <= _MOST_LISTED:
            return f"{'a' if count else 'an empty'} tensor of shape {_shape(value)}"
    plain = _plain(value, sort)
    if not isinstance(plain, np.ndarray):
        return f"[{', '.join(_shown(item, sort.element) for item in value)}]" if type(plain) is list else repr(plain)
    return repr(plain.tolist()).replace(".0,", ",").replace(".0]", "]").removesuffix(".0")


def _culprit(claim: Term, example: Example, run: Interpreter, places: list[str], lead: str = "") -> list[str]:
    """Follows a false claim down to one comparison, and gives the values of its two sides."""
    kind, args, value = claim.kind, claim.args, run.at(example)
    if kind is Kind.AND:
        return _culprit(next(part for part in args if _is_false(part, value)), example, run, places)
    if kind is Kind.OR:
        return _culprit(args[-1], example, run, places)
    if kind is Kind.ALL:
        domain = value(args[0])
        for point in run.search(domain if isinstance(domain, int) else tuple(domain)):
            place = const(point) if isinstance(point, int) else node(Kind.LIST, *map(const, point))
            if _is_false(apply(args[1], place), value):
                return _culprit(apply(args[1], place), example, run, [*places, repr(place)])
    if kind not in (Kind.EQ, Kind.LT, Kind.LE):
        return []
    if all(side.sort.is_tensor for side in args) and len({value(side).extent for side in args}) > 1:
        shapes = node(Kind.EQ, *[node(Kind.SHAPE, side) for side in args])
        return _culprit(shapes, example, run, places, "the shapes differ: ")
    left, right = (_shown(value(side), side.sort) for side in args)
    relation = {Kind.EQ: "==", Kind.LT: "<", Kind.LE: "<="}[kind]
    where = f"at {', '.join(places)} " if places else ""
    return [f"{where}{lead}it would need {left} {relation} {right}"]


def _is_false(claim: Term, value: Callable[[Term], Any]) -> bool:
    try:
        return not value(claim)
    except TooLarge:
        raise
    except ArithmeticError:
        return False


def _blamed(fault: Fault, lines: Sequence[Line]) -> Line:
    """The goal that a fault breaks. For one of definedness, that is the first which is false at its input."""
    if fault.title == DEFINED:
        for line in lines:
            if line.role is Role.GOAL and line.title not in (CONCLUSION, ADJOINT):
                value = Interpreter(_STEPS, likely=fault.likely).at(fault.example)
                with suppress(TooLarge), at_most(work_left() / 2):
                    if _is_false(line.claim, value):
                        return line
    return Line(Role.GOAL, fault.claim or FALSE, fault.title, lambda: fault.reason or repr(fault.claim))


def _arguments(example: Example) -> list[str]:
    return [f"  {given} = {_shown(value, given.sort)}" for given, value in example.items()]


def _evidence(line: Line, example: Example, likely: Collection[int] = ()) -> list[str]:
    lines = [f"false: {line.label}", *_arguments(example)]
    with suppress(ArithmeticError), at_most(work_left()):  # it may be too large to go through
        lines += _culprit(line.claim, example, Interpreter(_STEPS, likely=likely), [])
    return lines


def _refutation(fault: Fault, line: Line) -> list[str]:
    if fault.mismatch is None:
        lines = _evidence(line, fault.example, fault.likely)
        return [f"undefined: {fault.reason}", *lines[1:]] if line.title == DEFINED else lines
    place = ", ".join(repr(list(part) if isinstance(part, tuple) else part) for part in fault.mismatch.place[1:])
    given = "has no value" if fault.mismatch.gradient is None else f"gives {_rounded(fault.mismatch.gradient)}"
    sides = f"at {place} the gradient {given}, but the derivative is {_rounded(fault.mismatch.derivative)}"
    return [f"false: {line.label}", *_arguments(fault.example), sides]


def _rounded(value: Any) -> str:
    """A difference quotient is only near its limit, so what is far below 1 shows as 0."""
    return repr(round(_plain(value, REAL), 20) + 0.0).removesuffix(".0")


def _finding(outcome: Outcome, line: Line | None) -> list[str]:
    lines = [f"with {name}={value!r}" for name, value in outcome.verdict.trace.options.items()]
    if outcome.verdict.fault and line:
        return [*lines, *_refutation(outcome.verdict.fault, line)]
    if outcome.verdict.status == "vacuous":
        return [*lines, "no input meets all of the hypotheses"]
    if line and outcome.against:
        lines += _evidence(line, outcome.against)
    elif line:
        lines.append(f"stuck at: {line.label}")
        if line.title != ADJOINT and repr(line.claim) != line.label:
            lines.append(f"  that is, {line.claim}")
    return [*lines, *outcome.why]


def _goals(outcomes: Sequence[Outcome], verdict: Verdict, at_fault: Line | None) -> list[Goal]:
    definition = verdict.trace.definition
    last = [CONCLUSION] if isinstance(definition, Claim) else [ADJOINT] if isinstance(definition, Gradient) else []
    if verdict.status != "proved":
        is_unmet = verdict.status == "vacuous" or verdict.theorem is not None
        title = SATISFIABLE if is_unmet else at_fault.title if at_fault else [DEFINED, *last][-1]
        return [Goal(title, verdict.status)]
    titles = [line.title for outcome in outcomes for line in outcome.lines if line.title not in ("", *last)]
    return [
        Goal(title, "proved")
        for title in dict.fromkeys([SATISFIABLE, Topic.SIZES.value, Topic.READS.value, *titles, *last])
    ]


def _assumptions(lines: Sequence[Line]) -> list[str]:
    assumed = [line for line in lines if line.role is Role.ASSUMPTION]
    labels = list(dict.fromkeys(filter(None, [_brief(line.label) for line in assumed[: 4 * _MOST_ASSUMPTIONS]])))
    if len(labels) > _MOST_ASSUMPTIONS:
        labels[_MOST_ASSUMPTIONS:] = ["likewise for its other divisors, logarithms and roots"]
    return [*labels, _NO_KINK] if any(line.has_kinks for line in lines) else labels


def _brief(label: str) -> str:
    """Without the middle of a long formula."""
    return label if len(label) <= 2 * _KEPT_TEXT + 3 else f"{label[:_KEPT_TEXT]} … {label[-_KEPT_TEXT:]}"


def report(outcomes: Sequence[Outcome], seconds: float, work: float) -> Proof:
    """From an outcome for each choice of the definition's options. `work` limits the search for what to blame."""
    definition = outcomes[0].verdict.trace.definition
    verdict = worst(definition, [outcome.verdict for outcome in outcomes])
    outcome, trace = next(outcome for outcome in outcomes if outcome.verdict is verdict), verdict.trace
    at_fault, counterexample = outcome.stuck_at, None
    if verdict.fault:
        with own_budget(work):
            at_fault = _blamed(verdict.fault, outcome.lines)
        values = {given.payload: _plain(value, given.sort) for given, value in verdict.fault.example.items()}
        counterexample = {p.name: {**values, **trace.options}[p.name] for p in definition.parameters}
    if isinstance(definition, Gradient):
        conclusion = f"{definition.name} is defined, and is the adjoint of the derivative of {definition.of.name}"
    else:
        conclusion = repr(trace.results[0]) if isinstance(definition, Claim) else f"{definition.name} is defined"
    stated = [needed for needed in trace.requirements if not needed.implicit]
    theorems = [outcome.verdict.theorem for outcome in outcomes if outcome.verdict.theorem]
    used = [lemma.definition for theorem in theorems for lemma in theorem.rests_on]
    is_proved = verdict.status == "proved"
    return Proof(
        name=definition.name,
        status=verdict.status,
        seconds=seconds,
        variables=[
            f"{p.name}: {p.type.name if p.type else ' | '.join(map(repr, p.choices))}" for p in definition.parameters
        ],
        hypotheses=[repr(n.condition) + (f"  ({n.label})" if n.label != repr(n.condition) else "") for n in stated],
        assumptions=_assumptions([line for theorem in theorems for line in theorem.lines]) if verdict.theorem else [],
        conclusion=conclusion,
        goals=_goals(outcomes, verdict, at_fault),
        lemmas=list(dict.fromkeys(lemma.name for lemma in used if isinstance(lemma, Claim))),
        tested=sum(outcome.verdict.tested for outcome in outcomes),
        counterexample=counterexample,
        finding=[] if is_proved else _finding(outcome, at_fault),
    )
