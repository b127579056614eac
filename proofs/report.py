"""What `prove` returns, and how it reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from opsem.proofs.core.exact import Lazy, exact, points
from opsem.proofs.core.lines import ADJOINT, CONCLUSION, Role
from opsem.proofs.counterexamples.search import Example
from opsem.proofs.verdicts import SATISFIABLE, Status, Verdict
from opsem.spec import Claim, Gradient
from opsem.spec.conditions import Topic
from opsem.spec.sorts import BOOL, INDEX, INT, REAL, Sort
from opsem.spec.terms import Kind, Term, apply, const, node

_SIDES = "it would need {left} {relation} {right}"
_ADJOINT_SIDES = "the gradient gives {left}, but the derivative is {right}"
_MOST_SHOWN = 100_000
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
        }
        rows = [f"  {'' if k else head:9}{text}" for head, texts in sections.items() for k, text in enumerate(texts)]
        return "\n".join([f"{self.name}: {status}", *rows, *[f"  {line}" for line in self.finding]])

    __repr__ = __str__


@dataclass(frozen=True)
class LargeTensor:
    """Stands in a counterexample for a tensor that is too large to build. Indexing gives one entry."""

    shape: tuple[int, ...]
    entries: Lazy = field(repr=False)

    def __getitem__(self, index: tuple[int, ...]) -> Any:
        return _plain(self.entries[index], REAL)


def _plain(value: Any, sort: Sort) -> Any:
    """An exact value as `evaluate` takes it."""
    if not isinstance(value, Lazy):
        return float(getattr(value, "mid", value)) if sort is REAL else value
    if sort is INDEX or sort.element.parts:
        return (tuple if sort is INDEX else list)(_plain(item, sort.element) for item in value)
    shape = value.extent if isinstance(value.extent, tuple) else (value.extent,)
    if math.prod(shape) > _MOST_SHOWN:
        return LargeTensor(shape, value)
    return np.array([_plain(item, sort.element) for item in value], _DTYPES[sort.element]).reshape(shape)


def _shown(value: Any, sort: Sort) -> str:
    if isinstance(value, Fraction):
        return str(value)
    plain = _plain(value, sort)
    if isinstance(plain, LargeTensor):
        return f"a tensor of shape {plain.shape}"
    if not isinstance(plain, np.ndarray):
        return f"[{', '.join(_shown(item, sort.element) for item in value)}]" if type(plain) is list else repr(plain)
    if not plain.size or plain.size > 64:
        return f"{'an empty' if not plain.size else 'a'} tensor of shape {plain.shape}"
    return repr(plain.tolist()).replace(".0,", ",").replace(".0]", "]").removesuffix(".0")


def _culprit(claim: Term, example: Example, template: str, places: list[str]) -> list[str]:
    """Follows a false claim down to one comparison, and gives the values of its two sides."""
    kind, args = claim.kind, claim.args
    if kind is Kind.AND:
        return _culprit(next(part for part in args if not exact(part, example)), example, template, places)
    if kind is Kind.OR:
        return _culprit(args[-1], example, template, places)
    if kind is Kind.ALL:
        domain = exact(args[0], example)
        for point in points(domain if isinstance(domain, int) else tuple(domain)):
            place = const(point) if isinstance(point, int) else node(Kind.LIST, *map(const, point))
            if not exact(apply(args[1], place), example):
                return _culprit(apply(args[1], place), example, template, [*places, repr(place)])
    if kind not in (Kind.EQ, Kind.LT, Kind.LE):
        return []
    if all(side.sort.is_tensor for side in args) and len({exact(side, example).extent for side in args}) > 1:
        shapes = node(Kind.EQ, *[node(Kind.SHAPE, side) for side in args])
        return _culprit(shapes, example, f"the shapes differ: {template}", places)
    left, right = (_shown(exact(side, example), side.sort) for side in args)
    relation = {Kind.EQ: "==", Kind.LT: "<", Kind.LE: "<="}[kind]
    where = f"at {', '.join(places)} " if places else ""
    return [where + template.format(left=left, relation=relation, right=right)]


def _finding(verdict: Verdict) -> list[str]:
    line, example = verdict.at_fault, verdict.example
    lines = [f"with {name}={value!r}" for name, value in verdict.trace.options.items()]
    if line is not None:
        lines.append(f"{'false' if example is not None else 'stuck at'}: {line.label}")
        if example is None and line.title != ADJOINT and repr(line.claim) != line.label:
            lines.append(f"  that is, {line.claim}")
    if line is not None and example is not None:
        try:
            culprit = _culprit(line.claim, example, _ADJOINT_SIDES if line.forms else _SIDES, [])
        except ArithmeticError:
            culprit = []  # too large to go through
        lines += [*[f"  {given} = {_shown(value, given.sort)}" for given, value in example.items()], *culprit]
    return [*lines, verdict.why] if verdict.why else lines


def _goals(verdicts: Sequence[Verdict], worst: Verdict) -> list[Goal]:
    definition = worst.trace.definition
    lines = [line for verdict in verdicts for line in verdict.lines if line.title]
    titles = [SATISFIABLE, Topic.SIZES.value, Topic.READS.value]
    titles += [
        line.title for line in (*lines, *filter(None, [worst.at_fault])) if line.title not in (CONCLUSION, ADJOINT)
    ]
    titles += [CONCLUSION] * isinstance(definition, Claim) + [ADJOINT] * isinstance(definition, Gradient)
    if worst.status == "proved":
        return [Goal(title, "proved") for title in dict.fromkeys(titles)]
    return [Goal(worst.at_fault.title if worst.at_fault else SATISFIABLE, worst.status)]


def report(verdicts: Sequence[Verdict], seconds: float) -> Proof:
    """One verdict for each choice of the definition's options."""
    worst = min(verdicts, key=lambda verdict: ("refuted", "unknown", "vacuous", "proved").index(verdict.status))
    trace, definition = worst.trace, worst.trace.definition
    stated = [needed for needed in trace.requirements if not needed.implicit]
    lines = [line for verdict in verdicts if verdict.status == worst.status for line in verdict.lines]
    assumed = [line.label for line in lines if line.role is Role.ASSUMPTION]
    if isinstance(definition, Gradient):
        conclusion = f"{definition.name} is defined, and is the adjoint of the derivative of {definition.of.name}"
        assumed += ["no two reals that it compares are just crossing"] * any(line.has_kinks for line in lines)
    else:
        conclusion = repr(trace.results[0]) if isinstance(definition, Claim) else f"{definition.name} is defined"
    used = [lemma.definition for verdict in verdicts if verdict.theorem for lemma in verdict.theorem.rests_on]
    counterexample = None
    if worst.status == "refuted" and worst.example is not None:
        values = {given.payload: _plain(value, given.sort) for given, value in worst.example.items()}
        counterexample = {p.name: {**values, **trace.options}[p.name] for p in definition.parameters}
    return Proof(
        name=definition.name,
        status=worst.status,
        seconds=seconds,
        variables=[
            f"{p.name}: {p.type.name if p.type else ' | '.join(map(repr, p.choices))}" for p in definition.parameters
        ],
        hypotheses=[repr(n.condition) + (f"  ({n.label})" if n.label != repr(n.condition) else "") for n in stated],
        assumptions=list(dict.fromkeys(assumed)),
        conclusion=conclusion,
        goals=_goals(verdicts, worst),
        lemmas=list(dict.fromkeys(lemma.name for lemma in used if isinstance(lemma, Claim))),
        counterexample=counterexample,
        finding=[] if worst.status == "proved" else _finding(worst),
    )
