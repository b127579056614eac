"""Theorems: definitions whose obligations have all been shown, and the facts that they give."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass

from opsem.proofs.core.facts import SEAL, Fact, conjunction, equal, insist, normal, pruned
from opsem.proofs.core.infinities import has_infinity, over_reals
from opsem.proofs.core.lines import Line, Role
from opsem.proofs.core.obligations import obligations
from opsem.proofs.core.sums import Expander, SumLoop, nested
from opsem.spec.gradients import Gradient
from opsem.spec.simplify import call, implies, length, op, replace, rewrite
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import FALSE, TRUE, ZERO, Kind, Term, conjuncts, subterms, variable
from opsem.spec.theorems import Claim
from opsem.spec.traces import Step, Trace
from opsem.spec.work import OutOfWork


@dataclass(frozen=True, eq=False)
class Theorem:
    """For all arguments that meet the requirements, the definition is defined, and true if it is a claim."""

    seal: InitVar[object]
    trace: Trace
    lines: tuple[Line, ...]
    queries: tuple[str, ...]
    rests_on: tuple[Trace, ...]

    def __post_init__(self, seal: object) -> None:
        insist(seal is SEAL, "only the core makes theorems")

    @property
    def assumptions(self) -> list[Term]:
        return [line.claim for line in self.lines if line.role is Role.ASSUMPTION]

    @property
    def has_kinks(self) -> bool:
        return any(line.has_kinks for line in self.lines)


class Stuck(Exception):
    def __init__(self, line: Line, shown: Sequence[Line], is_out_of_work: bool = False) -> None:
        self.line, self.shown, self.is_out_of_work = line, shown, is_out_of_work

    def __str__(self) -> str:
        return self.line.label


type Tactic = Callable[[tuple[Term, ...], Term, bool], Fact | None]
"""From hypotheses, a goal, and whether that goal is only a guess."""

type Preference = Callable[[tuple[Term, ...], Term], bool]
"""Whether to try a goal as it is written before it is multiplied out."""


class _Known:
    """The hypotheses so far. One that gives an unknown's value is used to eliminate that unknown."""

    def __init__(self) -> None:
        self.claims: tuple[Term, ...] = ()
        self.sizes: tuple[Term, ...] = ()
        """The equations of eliminated lengths and sizes, which come back in the instances of a ∀."""
        self.is_defined = False
        self.solved: list[dict[Term, Term]] = []

    def form(self, claim: Term) -> Term:
        claim = over_reals(claim)
        for change in self.solved:
            claim = rewrite(claim, change)
        claim = rewrite(claim, dict(pair for known in self.claims for pair in _settled(known)))
        return pruned(claim, self.is_defined)

    def add(self, claim: Term) -> None:
        self.claims = conjuncts(conjunction([*self.claims, self.form(claim)]))

    def eliminate(self, a: Term, b: Term) -> bool:
        for unknown, value in ((a, b), (b, a)):
            if _is_unknown(unknown) and unknown not in subterms([value]):
                self.solved.append({unknown: value})
                self.sizes = tuple(rewrite(known, self.solved[-1]) for known in self.sizes)
                self.sizes += (equal(unknown, value),) if unknown.sort is INT and unknown.args else ()
                self.claims = conjuncts(rewrite(conjunction(self.claims), self.solved[-1]))
                return True
        return False

    def _eliminate_multiple(self, remainder: Term, zero: Term) -> bool:
        """An unknown that a divisor leaves nothing of is that divisor times a new unknown."""
        if remainder.kind is not Kind.MOD or zero is not ZERO:
            return False
        number, divisor = remainder.args
        if not _is_unknown(number):
            return False
        return self.eliminate(number, op(Kind.MUL, divisor, variable(f"({number} // {divisor})", INT)))

    def eliminate_integers(self) -> None:
        def solves(claim: Term) -> bool:
            is_equation = claim.kind is Kind.EQ and claim.args[0].sort is INT
            return is_equation and (self.eliminate(*claim.args) or self._eliminate_multiple(*claim.args))

        while any(map(solves, self.claims)):
            pass

    def eliminate_sequences(self, hypothesis: Term) -> None:
        """Equal sequences may differ out of bounds, so this needs all that follows to be defined."""
        for part in subterms([hypothesis], lambda part: part.kind is Kind.AND):
            if part.kind is Kind.EQ and all(arg.sort is INDEX for arg in part.args):
                self.eliminate(*map(self.form, part.args))


def _settled(known: Term) -> Iterator[tuple[Term, Term]]:
    """The truth values that plainly follow from one claim."""
    yield known, TRUE
    if known.kind is Kind.NOT:
        yield known.args[0], FALSE
    if known.kind in (Kind.LT, Kind.LE):
        yield op(Kind.LE, *known.args), TRUE
        yield op(Kind.LT, *known.args[::-1]), FALSE


def _is_unknown(term: Term) -> bool:
    """A parameter, its shape, its length, or one of its sizes."""
    if term.kind is Kind.AT:
        return term.args[1].kind is Kind.CONST and _is_unknown(term.args[0])
    return _is_unknown(term.args[0]) if term.kind in (Kind.LEN, Kind.SHAPE) else term.kind is Kind.VAR


class Theorems:
    """Accepts nothing about another definition but a Theorem, and remembers which were used."""

    def __init__(
        self,
        find: Callable[[Trace], Theorem | None],
        restate: Callable[[Trace], Trace | None],
        shows: Callable[[Term], bool],
    ) -> None:
        self.find, self.restatement, self.shows = find, restate, shows
        self.used: dict[Trace, None] = {}

    def _theorem(self, trace: Trace) -> Theorem | None:
        theorem = self.find(trace)
        if not isinstance(theorem, Theorem) or theorem.trace is not trace:
            return None
        self.used[trace] = None
        return theorem

    def is_proved(self, trace: Trace) -> bool:
        return self._theorem(trace) is not None

    def _gradient(self, trace: Trace) -> Theorem | None:
        """The law of an operator's written gradient."""
        written = trace.definition.written_gradient()
        if not isinstance(written, Gradient) or len(trace.results) != 1:
            return None
        ours = written.trace_for(trace, trace.results[0].sort)
        return self._theorem(ours) if written.forward(ours)[0] is trace else None

    def is_total(self, trace: Trace) -> bool:
        law = self._theorem(trace) if isinstance(trace.definition, Gradient) else self._gradient(trace)
        return law is not None and not law.assumptions

    def smooth_gradient(self, trace: Trace) -> tuple[Trace, Sequence[Term]] | None:
        law = self._gradient(trace)
        return None if law is None or law.has_kinks else (law.trace, law.assumptions)


def _forms(line: Line, known: _Known, is_claim: bool, as_written: Preference) -> Iterator[Term]:
    if line.forms:
        yield from map(known.form, line.forms())
        return
    goal = known.form(line.claim)
    if is_claim and any(part.kind is Kind.DIV or part.payload in ("exp", "log") for part in subterms([goal])):
        yield from [goal] if as_written(known.claims, goal) else []
        # Every divisor and logarithm of a theorem has been shown to be defined by now.
        yield Expander(defined=True).tidy(goal)
    yield goal


def _premise_and_rest(claim: Term) -> tuple[Term, Term]:
    """The hypotheses of a cited lemma, and what the citation says once they hold."""
    if claim.kind is Kind.AND:
        premises, rests = zip(*map(_premise_and_rest, claim.args), strict=True)
        return conjunction(premises), conjunction(rests)
    if claim.kind is Kind.ALL:
        loop = SumLoop.over(claim.args[0])
        premise, rest = _premise_and_rest(call(claim.args[1], loop.point))
        return nested(Kind.ALL, [loop], premise), nested(Kind.ALL, [loop], rest)
    if claim.kind is Kind.OR and claim.args[-2].kind is Kind.NOT:
        *cases, unmet, conclusion = claim.args
        return op(Kind.OR, FALSE, *cases, unmet.args[0]), op(Kind.OR, FALSE, *cases, conclusion)
    return TRUE, claim


def checked(tactic: Tactic, hypotheses: tuple[Term, ...], goal: Term, is_guess: bool = False) -> Fact | None:
    fact = tactic(hypotheses, goal, is_guess)
    if fact is not None:
        insist(isinstance(fact, Fact) and fact.claim is goal, "the tactic proved something else")
        insist(set(hypotheses).issuperset(fact.hypotheses), "the tactic assumed more than is known")
    return fact


def establish(
    trace: Trace,
    tactic: Tactic,
    find: Callable[[Trace], Theorem | None],
    restate: Callable[[Trace], Trace | None],
    induction: tuple[Term, Step] | None = None,
    as_written: Preference = lambda *_: False,
) -> Theorem:
    """Raises Stuck at the first goal that the tactic does not show. `induction` is a measure and a step to add."""
    if induction:
        insist(induction[0].sort is INT, "a measure is an integer")
        added = subterms([induction[0], induction[1].claim])
        insist(all(part.kind is not Kind.WITNESS for part in added), "a witness need not be well formed")
    known = _Known()
    library = Theorems(find, restate, lambda claim: show(known.form(claim), is_guess=True))
    measure, steps = (induction[0], [induction[1], *trace.steps]) if induction else (trace.measure, trace.steps)
    lines: list[Line] = []
    facts: dict[Term, Fact] = {}

    def show(goal: Term, is_guess: bool = False) -> bool:
        hypotheses = (*known.claims, *known.sizes)
        if goal not in facts and (fact := checked(tactic, hypotheses, goal, is_guess)) is not None:
            facts[goal] = fact
        return goal in facts

    for line in obligations(trace, library, steps, measure):
        is_goal = line.role in (Role.GOAL, Role.STEP)
        try:
            if is_goal and not any(map(show, _forms(line, known, isinstance(trace.definition, Claim), as_written))):
                raise Stuck(line, lines)
        except OutOfWork:
            raise Stuck(line, lines, is_out_of_work=True) from None
        if line.role is Role.DEFINED:
            known.is_defined = True
            for needed in trace.requirements:
                known.eliminate_sequences(needed.condition)
        elif line.role is Role.CITATION:
            for part in conjuncts(known.form(line.claim)):
                # Shown once here, a lemma's hypotheses need not be shown again for each goal.
                premise, rest = _premise_and_rest(part)
                known.add(rest if show(premise, is_guess=True) else part)
        elif line.is_kept or not is_goal:
            known.add(line.claim)
        if line.role in (Role.HYPOTHESIS, Role.DEFINED):
            known.eliminate_integers()
        lines.append(line)
    queries = dict.fromkeys(query for fact in facts.values() for query in fact.queries)
    used = dict.fromkeys([*library.used, *[lemma for fact in facts.values() for lemma in fact.lemmas]])
    return Theorem(SEAL, trace, tuple(lines), tuple(queries), tuple(used))


def _requirements(theorem: Theorem, values: Mapping[Term, Term]) -> Term:
    insist(isinstance(theorem, Theorem) and set(values) == set(theorem.trace.variables), "each parameter needs a value")
    stated = [*[needed.condition for needed in theorem.trace.requirements], *theorem.trace.results]
    insist(not any(map(has_infinity, (*stated, *values.values()))), "facts are about reals")
    for given, value in values.items():
        # A formula for a tensor, or for a function of a sequence, might look out of bounds, as a variable cannot.
        is_plain = not given.sort.is_tensor and all(part.is_scalar for part in given.sort.parts)
        insist(is_plain and value.sort is given.sort and not value.level, "a parameter cannot have that value")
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
    premise = _requirements(theorem, theorem.trace.at(a.args))
    return Fact(SEAL, implies(conjunction([premise, *[equal(x, y) for x, y in pairs]]), equal(a, b)))


def call_length(theorem: Theorem, term: Term) -> Fact:
    """A sequence that is defined has a natural length."""
    insist(term.kind is Kind.CALL and term.payload[0] is theorem.trace, "that is a call of something else")
    premise = _requirements(theorem, theorem.trace.at(term.args))
    return Fact(SEAL, implies(premise, op(Kind.LE, ZERO, length(term))))
