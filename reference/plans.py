"""The programs of a definition at fixed ranks. Each is made when it is first needed, and kept."""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache

from opsem.reference.dtypes import Takes, accepted_dtypes, dtype_name, takes
from opsem.reference.factoring import factored
from opsem.reference.patterns import conjuncts, new_axis, read, tabulated
from opsem.reference.program import Program
from opsem.reference.quantifiers import hastened, miniscoped, surely
from opsem.reference.ranges import equal_sizes, is_size
from opsem.spec.conditions import Condition, Topic, conditions, definedness, definedness_apart
from opsem.spec.gradients import DerivedGradient, Gradient
from opsem.spec.operators import is_listed
from opsem.spec.ranked import Layout, ranked
from opsem.spec.simplify import at, length, op, rewrite, sequence, simplify
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import FALSE, TRUE, ZERO, Kind, Term, const, substitute, subterms, variable
from opsem.spec.traces import Requirement, Trace


class Programs:
    def __init__(self, trace: Trace, layout: Layout) -> None:
        self.trace, self.ranked = trace, ranked(trace, layout)
        self._functions = {given: f for given, f in zip(trace.variables, layout, strict=True) if isinstance(f, Term)}
        self.entries = cache(self._entries)
        self.is_proved = is_listed(trace.definition)

    @cached_property
    def requirements(self) -> list[tuple[Requirement, Term]]:
        """Up to the first that the ranks alone break, after which none has a meaning."""
        found: list[tuple[Requirement, Term]] = []
        for needed in self.trace.requirements:
            found.append((needed, self.ranked.fix(needed.condition)))
            if found[-1][1] is FALSE:
                break
        return found

    @cached_property
    def _required(self) -> Term:
        return op(Kind.AND, *[miniscoped(term) for _, term in self.requirements])

    @cached_property
    def is_valid(self) -> Program | None:
        """None if all arguments of these ranks are."""
        needed = op(Kind.AND, *[miniscoped(term) for needed, term in self.requirements if not needed.inherent])
        return None if needed is TRUE else Program(self.trace.variables, [needed])

    @cached_property
    def deciding(self) -> tuple[Term, ...]:
        """What a function does is only judged where it is applied, so the functions are put in."""
        terms = [*[needed.condition for needed in self.trace.requirements], *_deciding(self.trace)]
        return tuple(substitute(term, self._functions) for term in terms)

    @cached_property
    def conditions(self) -> list[tuple[Condition, Term]]:
        """The parts of `is_defined`, to name the one that fails."""
        found = [each for term in self.deciding for each in conditions(term) if each.topic is not Topic.REALS]
        return [(condition, self.ranked.fix(condition.claim)) for condition in found]

    def _defined(self, claim: Term) -> Term:
        known = frozenset(conjuncts(miniscoped(self._with_equal_sizes(self._required))))
        return miniscoped(self._with_equal_sizes(self.ranked.fix(claim)), known)

    @cached_property
    def is_defined(self) -> Program:
        """For valid arguments: whether each read is in bounds, each divisor not 0 and each size natural."""
        return Program(self.trace.variables, [hastened(self._defined(definedness(self.deciding)))])

    @cached_property
    def is_surely_defined(self) -> Program:
        """Implies `is_defined`. It looks at the ends of ranges alone, which is usually enough."""
        return Program(self.trace.variables, [surely(self._defined(definedness_apart(self.deciding)))])

    @cached_property
    def dtypes(self) -> list[str]:
        """For each result, the name of its dtype, or VALUES."""
        return [dtype_name(simplify(substitute(result, self._functions), True)) for result in self.trace.results]

    @cached_property
    def results(self) -> Program:
        return Program(self.trace.variables, list(map(self._with_equal_sizes, self.ranked.results)), self.dtypes)

    @cached_property
    def factored(self) -> Program:
        """`results` for floats, in a form that takes longer to find and less time to run. It may raise NotFinite."""
        terms = tuple(map(factored, self.results.terms))
        return self.results if terms == self.results.terms else Program(self.trace.variables, terms, self.dtypes)

    def _with_equal_sizes(self, term: Term) -> Term:
        """With one name for the sizes that are required to be equal, so that equal values are computed once."""
        return rewrite(term, self._equal_sizes)

    @cached_property
    def _equal_sizes(self) -> dict[Term, Term]:
        return equal_sizes(conjuncts(self._required), lambda old, new: is_size(old) and is_size(new))

    @cached_property
    def shapes(self) -> Program:
        return Program(self.trace.variables, list(map(_shape, self.ranked.results)))

    def _entries(self, which: int) -> Program:
        """Of one result, given also a position in it if it is a list, and a matrix with an index in each row."""
        result = self.ranked.fix(self.trace.results[which], store=False)
        position, points = variable("position", INT), variable("points", tensor_of(INT))
        tensor = at(result, position) if result.sort.is_seq else result
        row = new_axis(at(op(Kind.SHAPE, points), ZERO), ())
        index = [read(points, [row, const(k)]) for k in range(length(op(Kind.SHAPE, tensor)).payload)]
        chosen = tabulated([row], read(tensor, index))
        return Program([*self.trace.variables, position, points], [chosen], [self.dtypes[which]])


def _deciding(trace: Trace) -> Sequence[Term]:
    """Terms that are defined where the results are. A derived gradient reads what its operator reads, and no more."""
    calls = [term.payload[0] for term in subterms(trace.results) if term.kind is Kind.CALL]
    is_written = any(isinstance(call.definition, Gradient) and not is_listed(call.definition) for call in calls)
    if is_written or not isinstance(trace.definition, DerivedGradient):
        return trace.results
    forward, ours = trace.definition.forward(trace)
    return [substitute(result, ours) for result in forward.results]


def _shape(result: Term) -> Term:
    if result.sort.is_seq and result.sort.element.parts:
        return sequence(length(result), lambda k: _shape(at(result, k)))
    if result.sort.is_tensor:
        return op(Kind.SHAPE, result)
    return op(Kind.LIST, length(result)) if result.sort.is_seq else op(Kind.LIST)


plan = lru_cache(maxsize=1 << 12)(Programs)


@lru_cache(maxsize=1 << 10)
def takes_with(trace: Trace, functions: tuple[tuple[Term, Term], ...]) -> Takes:
    """The accepted dtypes, once the function parameters are known."""
    return max(accepted_dtypes(trace), takes(simplify(substitute(term, dict(functions))) for term in trace.results))
