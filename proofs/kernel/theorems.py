"""Theorems: definitions whose whole outline has been shown, and the facts that they give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass

from opsem.proofs.kernel.facts import SEAL, Fact, conjunction, equal, insist
from opsem.proofs.kernel.outlines import Line, Role, normal, outline
from opsem.proofs.kernel.sums import Expander
from opsem.spec import Claim
from opsem.spec.simplify import conjuncts, implies, replace, rewrite
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import TRUE, Kind, Term, subterms
from opsem.spec.traces import Step, Trace


@dataclass(frozen=True, eq=False)
class Theorem:
    """For all arguments that meet the requirements, the definition is defined, and true if it is a claim."""

    seal: InitVar[object]
    trace: Trace
    lines: tuple[Line, ...]
    queries: tuple[str, ...]
    rests_on: tuple[Trace, ...]

    def __post_init__(self, seal: object) -> None:
        insist(seal is SEAL, "only the kernel makes theorems")


class Stuck(Exception):
    def __init__(self, line: Line, shown: Sequence[Line]) -> None:
        super().__init__(line.label)
        self.line, self.shown = line, shown


Tactic = Callable[[tuple[Term, ...], Term], Fact | None]


class _Known:
    """The hypotheses so far. One that gives an unknown's value is used to eliminate that unknown."""

    def __init__(self) -> None:
        self.claims: tuple[Term, ...] = ()
        self.lengths: tuple[Term, ...] = ()
        """The eliminated lengths: unlike other unknowns, they come back when two sequences are compared."""
        self.solved: list[dict[Term, Term]] = []

    def form(self, claim: Term) -> Term:
        claim = normal(claim)
        for change in self.solved:
            claim = rewrite(claim, change)
        return rewrite(claim, dict.fromkeys(self.claims, TRUE))

    def add(self, claim: Term) -> None:
        self.claims = conjuncts(conjunction([*self.claims, self.form(claim)]))

    def eliminate(self, a: Term, b: Term) -> bool:
        for unknown, value in ((a, b), (b, a)):
            if _is_unknown(unknown) and unknown not in subterms([value]):
                self.solved.append({unknown: value})
                self.lengths = tuple(rewrite(known, self.solved[-1]) for known in self.lengths)
                self.lengths += (equal(unknown, value),) if unknown.kind is Kind.LEN else ()
                self.claims = conjuncts(rewrite(conjunction(self.claims), self.solved[-1]))
                return True
        return False

    def eliminate_integers(self) -> None:
        while any(c.kind is Kind.EQ and c.args[0].sort is INT and self.eliminate(*c.args) for c in self.claims):
            pass

    def eliminate_sequences(self, hypothesis: Term) -> None:
        """Equal sequences may differ out of bounds, so this needs all that follows to be defined."""
        for part in subterms([hypothesis], lambda part: part.kind is Kind.AND):
            if part.kind is Kind.EQ and all(arg.sort is INDEX for arg in part.args):
                self.eliminate(*map(self.form, part.args))


def _is_unknown(term: Term) -> bool:
    """A parameter, its shape, its length, or one of its sizes."""
    if term.kind is Kind.AT:
        return term.args[1].kind is Kind.CONST and _is_unknown(term.args[0])
    return _is_unknown(term.args[0]) if term.kind in (Kind.LEN, Kind.SHAPE) else term.kind is Kind.VAR


class _Library:
    """Accepts nothing about another definition but a Theorem, and remembers which were used."""

    def __init__(self, find: Callable[[Trace], Theorem | None], restate: Callable[[Trace], Trace | None]) -> None:
        self.find, self.restatement = find, restate
        self.used: dict[Trace, None] = {}

    def is_proved(self, trace: Trace) -> bool:
        theorem = self.find(trace)
        if isinstance(theorem, Theorem) and theorem.trace is trace:
            self.used[trace] = None
            return True
        return False


def _forms(line: Line, known: _Known, is_claim: bool) -> Iterator[Term]:
    goal = known.form(line.tidied() if line.tidied else line.claim)
    if is_claim and any(part.kind is Kind.DIV or part.payload in ("exp", "log") for part in subterms([goal])):
        # Every divisor and logarithm of a theorem has been shown to be defined by now.
        yield Expander(defined=True).tidy(goal)
    yield goal


def establish(
    trace: Trace,
    tactic: Tactic,
    find: Callable[[Trace], Theorem | None],
    restate: Callable[[Trace], Trace | None],
    induction: tuple[Term, Step] | None = None,
) -> Theorem:
    """Raises Stuck at the first goal that the tactic does not show. `induction` is a measure and a step to add."""
    library, known = _Library(find, restate), _Known()
    measure, steps = (induction[0], [induction[1], *trace.steps]) if induction else (trace.measure, trace.steps)
    lines: list[Line] = []
    facts: dict[Term, Fact] = {}
    for line in outline(trace, library, steps, measure):
        if line.role in (Role.GOAL, Role.STEP):
            for goal in _forms(line, known, isinstance(trace.definition, Claim)):
                hypotheses = (*known.claims, *known.lengths)
                fact = facts.get(goal) or tactic(hypotheses, goal)
                if fact is not None:
                    insist(isinstance(fact, Fact) and fact.claim is goal, "the tactic proved something else")
                    insist(goal in facts or set(hypotheses).issuperset(fact.hypotheses), "the tactic assumed more")
                    facts[goal] = fact
                    break
            else:
                raise Stuck(line, lines)
        if line.role is Role.DEFINED:
            for needed in trace.requirements:
                known.eliminate_sequences(needed.condition)
        elif line.is_kept or line.role not in (Role.GOAL, Role.STEP):
            known.add(line.claim)
        if line.role in (Role.HYPOTHESIS, Role.DEFINED):
            known.eliminate_integers()
        lines.append(line)
    queries = dict.fromkeys(query for fact in facts.values() for query in fact.queries)
    used = dict.fromkeys([*library.used, *[lemma for fact in facts.values() for lemma in fact.lemmas]])
    return Theorem(SEAL, trace, tuple(lines), tuple(queries), tuple(used))


def _requirements(theorem: Theorem, values: Mapping[Term, Term]) -> Term:
    insist(isinstance(theorem, Theorem) and set(values) == set(theorem.trace.variables), "each parameter needs a value")
    for given, value in values.items():
        # A formula for a tensor, or for a function of a sequence, might look out of bounds, as a variable cannot.
        is_plain = not given.sort.is_tensor and all(part.is_scalar for part in given.sort.parts)
        insist(is_plain and value.sort is given.sort and not value.level, f"{given} cannot be {value}")
    return replace(conjunction(normal(needed.condition) for needed in theorem.trace.requirements), values)


def specialisation(theorem: Theorem, values: Mapping[Term, Term]) -> Fact:
    """A claim about scalars and sequences, at simplified values."""
    insist(isinstance(theorem.trace.definition, Claim), "only a claim has a conclusion")
    premise = _requirements(theorem, values)
    return Fact(SEAL, implies(premise, replace(normal(theorem.trace.results[0]), values)), lemmas=(theorem.trace,))


def call_congruence(theorem: Theorem, a: Term, b: Term) -> Fact:
    """A definition that reads only in bounds gives equal results for equal arguments."""
    insist(a.kind is b.kind is Kind.CALL and a.payload == b.payload and a.payload[0] is theorem.trace, "other calls")
    pairs = list(zip(a.args, b.args, strict=True))
    insist(all(x is y for x, y in pairs if x.sort.is_function), "functions cannot be compared")
    premise = _requirements(theorem, dict(zip(theorem.trace.variables, a.args, strict=True)))
    return Fact(SEAL, implies(conjunction([premise, *[equal(x, y) for x, y in pairs]]), equal(a, b)))
