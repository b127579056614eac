"""Tests of a definition on numbers: a second reading, which uses none of its obligations.

Anyone may propose an input. It counts if it meets the definition's own requirements.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from opsem.proofs.core.exact import Formula, Interpreter, Lazy, size
from opsem.proofs.core.facts import conjunction
from opsem.proofs.core.infinities import has_infinity, over_reals
from opsem.proofs.core.kinks import roots
from opsem.proofs.core.lines import ADJOINT, CONCLUSION, law_of
from opsem.proofs.core.numbers import NoValue, TooLarge, Undecided, Undefined, real
from opsem.proofs.core.quotients import (
    SPARE_BITS,
    Kink,
    Mismatch,
    Place,
    Quotients,
    arithmetic_for,
    changed,
    computed_scale_bits,
    element,
    places_in,
    scale_bits,
    value_or_none,
)
from opsem.proofs.core.theorems import Tactic, checked
from opsem.spec.adjoints import differentiable_inputs, float_results
from opsem.spec.conditions import Topic, conditions
from opsem.spec.expr import Expr
from opsem.spec.gradients import Gradient, same_shape
from opsem.spec.sorts import REAL
from opsem.spec.terms import Kind, Term, conjuncts, contains, substitute, subterms
from opsem.spec.theorems import Claim
from opsem.spec.traces import Trace

type Example = Mapping[Term, Any]
"""An exact value for each variable."""

DEFINED = "it is defined"
_CONDITIONS_AT_LENGTH = 8
"""How many conditions may use up their steps, for the price of one run."""
_ASSUMPTION_STEPS = 200_000
"""As many as the longest run of the operator itself may take."""


@dataclass(frozen=True)
class Fault:
    """An input at which the definition is wrong."""

    example: Example
    title: str
    reason: str = ""
    claim: Term | None = None
    """What is false there."""
    mismatch: Mismatch | None = None
    likely: Collection[int] = ()


def constants_in(trace: Trace) -> list[Term]:
    """Those of a definition, of all that it calls and, for a gradient, of its operator."""
    traces = [trace, *([trace.definition.forward(trace)[0]] if isinstance(trace.definition, Gradient) else [])]
    found: dict[Term, None] = {}
    for known in traces:  # it grows as it goes
        for part in subterms([*known.results, *[needed.condition for needed in known.requirements]]):
            if part.kind is Kind.CONST and not has_infinity(part):
                found[part] = None
            elif part.kind is Kind.CALL and part.payload[0] not in traces:
                traces.append(part.payload[0])
    return list(found)


class Trials:
    """What the inputs so far have shown. The tactic is for requirements about a whole type, which cannot be run."""

    def __init__(self, trace: Trace, tactic: Tactic) -> None:
        self.trace, self.tactic = trace, tactic
        self.requirements = conjuncts(*[needed.condition for needed in trace.requirements])
        self.constants = constants_in(trace)
        self._fault: Fault | None = None
        self.met = 0
        """The inputs that met the requirements."""
        self.agreed = 0
        """Those at which the whole claim was seen to hold, as far as the digits go."""
        self.too_large = 0
        self.smooth: list[Example] = []
        """Inputs with elements at which a gradient's operator was seen to be smooth."""
        self.seeks_smooth = True
        """To see that takes six more runs, so it is done until one is found, or when another is asked for."""
        self._obstacles: set[str] = set()
        """What else was seen of the operator: "not smooth" or "too large"."""

    def inhabits(self, assumptions: Sequence[Term]) -> bool:
        """Whether a law with these assumptions speaks of a smooth input. If all are too large, nothing is known."""
        if not self.smooth:
            return self._obstacles == {"too large"}
        for example in self.smooth:
            with suppress(Undefined, Undecided):
                if all(map(Interpreter(_ASSUMPTION_STEPS).at(example), assumptions)):
                    return True
        return False

    @property
    def fault(self) -> Fault | None:
        """The latest of those that are of the same kind as the first, which lets a search shrink it."""
        return self._fault

    def run(self, example: Example, steps: int, likely: Collection[int] = (), in_full: bool = False) -> Fault | None:
        """With `in_full`, elements that no result uses must be defined too, as `evaluate` demands."""
        run = Interpreter(steps, likely=likely)
        fault = None
        try:
            if self._meets(example, run, in_full):
                self.met += 1
                fault = self._tested(example, run, in_full)
        except Undefined as error:
            fault = Fault(example, DEFINED, str(error), likely=likely)
        except TooLarge, RecursionError:
            self.too_large += 1
        except Undecided:
            pass
        if fault and (self._fault is None or fault.title == self._fault.title):
            self._fault = fault
        return fault

    def _meets(self, example: Example, run: Interpreter, in_full: bool) -> bool:
        """Raises Undefined if a requirement is, and no other is false."""
        value, undefined, boundless = run.at(example), "", []
        for claim in self.requirements:
            try:
                if in_full:
                    self._is_defined_in_full([claim], example, run)
                if not value(claim):
                    return False
            except Undefined as error:
                undefined = undefined or str(error)
            except TooLarge:
                raise
            except Undecided:
                if not contains(over_reals(claim), Kind.EVERY):
                    raise
                boundless.append(claim)
        if boundless and (undefined or not self._are_shown(boundless, example)):
            return False
        if undefined:
            raise Undefined(undefined)
        return True

    def _are_shown(self, boundless: Sequence[Term], example: Example) -> bool:
        formulas = {given: value.term for given, value in example.items() if isinstance(value, Formula)}
        known = [substitute(claim, formulas) for claim in self.requirements if claim not in boundless]
        goal = conjunction(over_reals(substitute(claim, formulas)) for claim in boundless)
        if any(map(has_infinity, self.requirements)):
            return False  # the limits of their translation have not been shown
        return checked(self.tactic, conjuncts(conjunction(map(over_reals, known))), goal) is not None

    def _is_defined_in_full(self, terms: Sequence[Term], example: Example, run: Interpreter) -> None:
        for found in (found for term in terms for found in conditions(term)):
            if found.topic is not Topic.REALS or isinstance(self.trace.definition, Claim):
                # Each has its own steps, since a long one that holds may come before one that fails at once.
                value = Interpreter(run.steps / _CONDITIONS_AT_LENGTH, likely=run.likely).at(example)
                with suppress(NoValue, Undecided):
                    if not value(found.claim):
                        raise Undefined(f"it is false that {found.label}")

    def _tested(self, example: Example, run: Interpreter, in_full: bool) -> Fault | None:
        value, definition = run.at(example), self.trace.definition
        if in_full:
            self._is_defined_in_full(self.trace.results, example, run)
        if isinstance(definition, Gradient):
            return self._gradient(definition, example, run, in_full)
        if isinstance(definition, Claim):
            try:
                if not value(self.trace.results[0]):
                    return Fault(example, CONCLUSION, claim=self.trace.results[0], likely=run.likely)
            except TooLarge:
                raise
            except Undecided:
                pass  # the intervals round the sides of a true equation overlap
        else:
            for result in self.trace.results:
                _compute(partial(value, result), run)
        self.agreed += 1
        return None

    def _gradient(self, gradient: Gradient, example: Example, run: Interpreter, in_full: bool) -> Fault | None:
        forward, ours = gradient.forward(self.trace)
        inputs = [ours[given] for given in differentiable_inputs(forward)]
        outputs = [substitute(result, ours) for result in float_results(forward)]
        value = run.at(example)
        if in_full:
            self._is_defined_in_full(outputs, example, run)
        for promise in self.trace.promises:
            with suppress(NoValue):
                if not value(promise.condition):
                    raise Undefined(f"it is false that {promise.label}")
        for given, result in zip(inputs, self.trace.results, strict=True):
            fits = same_shape(Expr(result), Expr(given)).term
            if not value(fits):
                return Fault(example, ADJOINT, f"the gradient to {given} has its shape", fits)
        try:
            return self._differences(example, run, inputs, outputs)
        except NoValue, Kink:
            self._obstacles.add("not smooth")
            # There is no derivative to compare with, but reads must still be in bounds.
            for term in (*outputs, *self.trace.results):
                _compute(partial(value, term), run)
            return None
        except TooLarge:
            self._obstacles.add("too large")
            raise

    def _differences(
        self, example: Example, run: Interpreter, inputs: list[Term], outputs: list[Term], least_bits: int = 0
    ) -> Fault | None:
        given = [example[source] for source in inputs]
        places = list(places_in(given, run))
        numbers = [real(constant.payload) for constant in self.constants if constant.sort is REAL]
        numbers += [example[source] for source in self.trace.variables if source.sort is REAL]
        bits = max(least_bits, scale_bits([*numbers, *[element(given, place) for place in places]]))
        run.arithmetic = arithmetic_for(bits)
        quotients = Quotients(run, example, inputs, outputs, bits)

        def weight(place: Place, dy: Fraction) -> Fraction:
            return Fraction(0) if isinstance(quotients.here[place], float) else dy  # an infinity has no derivative

        cotangents = self.trace.variables[: len(outputs)]
        example = {**example, **{dy: changed(example[dy], (k,), weight) for k, dy in enumerate(cotangents)}}
        results = list(map(run.at(example), self.trace.results))
        slopes = {place: value_or_none(results, place) for place in places}
        mismatch = quotients.mismatch([example[dy] for dy in cotangents], slopes)
        if mismatch is None:
            if places and quotients.finite and self.seeks_smooth:
                quotients.insist_smooth(places)  # a dy of zeros agrees with any gradient at a kink
                self.smooth.append(example)
                self.seeks_smooth = False
            self.agreed += 1
            return None
        if not least_bits:
            needed_bits = computed_scale_bits(run, example, outputs)
            if needed_bits > bits + SPARE_BITS:
                return self._differences(example, run, inputs, outputs, needed_bits)
        if all(_is_empty(example[dy]) for dy in cotangents):
            # Broadcasting against an empty tensor drops one that was computed, and may have had no value or no slope.
            needs = [found for output in outputs for found in conditions(output)]
            if not all(run.at(example)(found.claim) for found in (*needs, *roots(outputs, inputs, may_stay=True))):
                return None
        source = inputs[mismatch.place[0]]
        return Fault(example, ADJOINT, law_of(source), mismatch=mismatch)


def _is_empty(value: Lazy) -> bool:
    """Of a tensor, or of a list of them."""
    return not size(value.extent) or (isinstance(value.extent, int) and any(map(_is_empty, value)))


def _compute(whole: Callable[[], Any], run: Interpreter) -> None:
    """Every element, for the errors that it may raise. A real may have no value."""
    with suppress(NoValue):
        value = whole()
        for point in run.search(value.extent) if isinstance(value, Lazy) else ():
            _compute(partial(value.element, point), run)
