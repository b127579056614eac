"""The shape of a result from the shapes of the arguments, on numbers or symbols."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from opsem.inference.reading import Symbols, items
from opsem.reference.ranges import reduced
from opsem.spec import Operator, SpecError
from opsem.spec.conditions import RULES, Collector, Condition, Topic
from opsem.spec.display.printing import formula
from opsem.spec.nesting import recursing
from opsem.spec.operators import is_listed
from opsem.spec.ranked import Ranked, picks_axes
from opsem.spec.simplify import at, length, op, over, replace, sequence
from opsem.spec.sorts import INDEX, INT, Sort
from opsem.spec.terms import (
    FALSE,
    FOLDS,
    TRUE,
    ZERO,
    Kind,
    Term,
    conjuncts,
    const,
    contains,
    make,
    variable,
)
from opsem.spec.traces import Requirement, Trace

_Sizes = tuple[int | str, ...]
_LONGEST_LIST = 10_000


class Mismatch(SpecError):
    """Shapes that break a requirement, whatever their symbols stand for."""


class Inferred(tuple[Any, ...]):
    """A shape, or one for each of several results. A size is an int, a formula, or "?" if data decides it."""

    results: list[_Sizes | list[_Sizes] | Each]
    """One for each result, however many there are."""
    conditions: tuple[str, ...]
    """What the symbols must satisfy for the call to be valid."""
    notes: tuple[str, ...]
    """What each "?" depends on."""


@dataclass(frozen=True)
class Each:
    """The shapes of a list whose length is not a number: `shape` at each `position` below `count`."""

    shape: _Sizes
    position: str
    count: str


@recursing
def shape(operator: Operator, /, *arguments: Any, **options: Any) -> Inferred:
    """Give a shape in place of each tensor. A name, such as "n", stands for any natural number.

    Raises SpecError if no values of the names meet the operator's requirements.
    """
    if not isinstance(operator, Operator):
        raise SpecError(f"shapes are inferred for an operator or a gradient, such as ops.tile, not {operator!r:.60}")
    signature = operator.signature
    try:
        signature.bind_partial(*arguments, **options)  # names a misspelt option, and not the one that it leaves out
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        variant = operator.variant(bound.arguments)
    except TypeError as error:
        raise SpecError(f"{operator.name}{signature}: {error}") from None
    return _Call(operator.trace(variant), bound.arguments).inferred()


def written(value: Any) -> str:
    """A shape as it is typed on the command line, or a list of them."""
    if isinstance(value, Each):
        return f"{written([value.shape])[:-1]} for {value.position} < {value.count}]"
    if isinstance(value, list):
        return f"[{', '.join(f'({written(part)})' if part else '()' for part in value)}]"
    return ",".join(map(str, value)) or "()"


@dataclass(frozen=True, eq=False)
class _Template:
    """A trace with its ranks fixed and a variable for each size, so that a failure can name its axis."""

    ranked: Ranked
    slots: dict[Term, str]
    """The variables, each with its place in words."""
    demands: dict[Term, tuple[Requirement | Condition, frozenset[Term]]]
    """Each thing that sizes alone must satisfy, with where it comes from and the parameters that it speaks of."""


def _fixed(given: Term, name: str, form: Any, slots: dict[Term, str]) -> Term:
    """A parameter in the nesting that `_form` gave, with a new variable in `slots` for each size that is left open."""

    def slot(place: str) -> Term:
        made = variable(place, INT)
        slots[made] = place
        return made

    if given.sort is INT:
        return form or slot(name)
    if given.sort is INDEX:
        return make(Kind.LIST, INDEX, tuple(entry or slot(f"element {k} of {name}") for k, entry in enumerate(form)))
    if given.sort.is_tensor:
        sizes = make(Kind.LIST, INDEX, tuple(slot(f"axis {k} of {name}") for k in range(len(form))))
        return over(Kind.TENSOR, sizes, lambda i: op(Kind.READ, given, i))
    pieces = [_fixed(at(given, const(k)), f"{name}[{k}]", piece, slots) for k, piece in enumerate(form)]
    return make(Kind.LIST, given.sort, tuple(pieces)) if pieces else sequence(ZERO, lambda k: at(given, k))


@lru_cache(maxsize=1 << 10)
def _template(trace: Trace, forms: tuple[tuple[Term, Any], ...]) -> _Template:
    slots: dict[Term, str] = {}
    ranked = Ranked(trace, {given: _fixed(given, given.payload, form, slots) for given, form in forms})
    stated = [(needed, needed.condition.free, term) for needed, term in ranked.requirements]
    defined = [(needed, needed.claim.free, ranked.fix(needed.claim)) for needed in _size_conditions(trace)]
    demands: dict[Term, Any] = {}
    for source, mentioned, term in [*stated, *defined]:
        for part in conjuncts(term):
            if part.free <= slots.keys() and (isinstance(source, Requirement) or not _has_loop(part)):
                demands.setdefault(part, (source, mentioned))
    return _Template(ranked, slots, demands)


@lru_cache(maxsize=1 << 10)
def _size_conditions(trace: Trace) -> list[Condition]:
    """An operator that is not proved may have sizes that are not defined."""
    terms = [*[needed.condition for needed in trace.requirements], *trace.results]
    collector = _OfSizes(RULES, lambda _: False)
    return [needed for term in terms for needed in collector.of(term) if needed.topic is not Topic.REALS]


class _OfSizes(Collector):
    def _bound(self, function: Term, domain: Term | None) -> Iterator[Condition]:
        """Conditions on elements are each a ∀, and are left out."""
        return iter(())

    def _call(self, term: Term) -> Iterator[Condition]:
        """An operator of the catalogue is proved, so its requirements are all that it needs."""
        trace = term.payload[0]
        return islice(super()._call(term), len(trace.definition.needs(trace)) if is_listed(trace.definition) else None)


def _has_loop(term: Term) -> bool:
    return contains(term, *FOLDS, Kind.RECURSE)


def _leaves(value: Any) -> Iterator[Term]:
    for part in value if isinstance(value, list) else [value]:
        yield from _leaves(part) if isinstance(part, list) else [part]


def _form(value: Any, keeps_numbers: bool) -> Any:
    """The nesting of an argument, with None for each size that the template leaves open."""
    if isinstance(value, list):
        return tuple(_form(part, keeps_numbers) for part in value)
    return value if keeps_numbers and value.kind is Kind.CONST else None


def _read(symbols: Symbols, sort: Sort, given: Any, picks_axis: bool = False) -> Any:
    if sort is INT:
        number = symbols.size(given)
        if picks_axis and number.kind is not Kind.CONST:
            raise SpecError(f"it decides an axis or a rank, so it must be a number, not {given!r}")
        return number
    if sort is INDEX:
        return symbols.shape(given.tolist() if hasattr(given, "tolist") else given)
    if sort.is_tensor:
        sizes = symbols.shape(given)
        if any(size.kind is Kind.CONST and size.payload < 0 for size in sizes):
            raise SpecError(f"a size cannot be negative, as in {given!r}: write a name for one that is not known")
        return sizes
    if not isinstance(given, str | list | tuple):
        raise SpecError(f"expected a list of shapes, not {given!r}")
    return [_read(symbols, sort.element, part) for part in (items(given) if isinstance(given, str) else given)]


class _Call:
    """One call's sizes, put into the template for its ranks."""

    def __init__(self, trace: Trace, arguments: Mapping[str, Any]) -> None:
        self.trace, self.symbols = trace, Symbols()
        self.given: dict[Term, Any] = {}
        picks = picks_axes(trace)
        for given in trace.variables:
            if given.sort in (INT, INDEX) or given.sort.is_tensor or (given.sort.is_seq and given.sort.element.parts):
                try:
                    self.given[given] = _read(self.symbols, given.sort, arguments[given.payload], given in picks)
                except SpecError as error:
                    raise SpecError(f"argument {given.payload} of {trace}: {error}") from None
        forms = {given: _form(value, given in picks) for given, value in self.given.items()}
        self.template = _template(trace, tuple(forms.items()))
        sizes = [
            size
            for given, value in self.given.items()
            for size in _leaves(value)
            if _form(size, given in picks) is None
        ]
        self.sizes = dict(zip(self.template.slots, sizes, strict=True))
        self.known: list[Term] = []
        self.notes: list[str] = []

    def inferred(self) -> Inferred:
        provisos = []
        for demand, (source, mentioned) in self.template.demands.items():
            claim = reduced(self._filled(demand), self.known)
            if claim is FALSE:
                raise Mismatch(f'{self.trace} requires "{source.label}", but {self._evidence(demand, mentioned)}')
            if claim is not TRUE:
                self.known.append(claim)
                provisos.append(f"{formula(claim)} ({source.label})")
        results = [self._result(result) for result in self.template.ranked.results]
        found = Inferred(results if self.trace.is_tuple or isinstance(results[0], Each) else results[0])
        found.results = results
        found.conditions, found.notes = tuple(provisos), tuple(dict.fromkeys(self.notes))
        return found

    def _filled(self, term: Term) -> Term:
        """With this call's sizes, and as a number if no name is left in it."""
        term = replace(term, self.sizes)
        if term.free or term.kind is Kind.CONST:
            return term
        from opsem.proofs.core.exact import Undecided, Undefined, exact

        try:
            return const(exact(term, {}))
        except Undecided, Undefined:
            return term

    def _evidence(self, demand: Term, mentioned: frozenset[Term]) -> str:
        facts = [f"{place} is {self.sizes[slot]}" for slot, place in self.template.slots.items() if slot in demand.free]
        for given, value in self.given.items():
            if given in mentioned and not demand.free:
                text = str(value) if given.sort is INT else written(_nested(value, given.sort))
                facts.append(f"{given} {'is' if given.sort in (INT, INDEX) else 'has shape'} {text}")
        earlier = [formula(fact) for fact in self.known if fact.free & self._filled(demand).free]
        listed = " and ".join(filter(None, [", ".join(facts[:-1]), *facts[-1:]])) or "it never holds"
        return listed + (f", where {' and '.join(earlier)}" if earlier else "")

    def _result(self, result: Term) -> _Sizes | list[_Sizes] | Each:
        if result.sort.is_tensor:
            return self._tensor(result)
        count = self._size(length(result), "the number of results")
        if isinstance(count, int) and count <= _LONGEST_LIST:
            return [self._tensor(at(result, const(k))) for k in range(count)]
        name = "k"
        while name in self.symbols.variables:
            name += "_"
        return Each(self._tensor(at(result, variable(name, INT))), name, str(count))

    def _tensor(self, result: Term) -> _Sizes:
        sizes = op(Kind.SHAPE, result)
        rank = self._size(length(sizes), "the rank")
        if not isinstance(rank, int):
            cause = self.notes[-1] if rank == "?" else f"the rank is {rank}, so give numbers for those names"
            raise SpecError(f"{self.trace}'s result has no one shape: {cause}")
        return tuple(self._size(at(sizes, const(k)), f"axis {k}") for k in range(rank))

    def _size(self, size: Term, place: str) -> int | str:
        data = sorted(str(given) for given in size.free.intersection(self.trace.variables))
        if data:
            self.notes.append(f"{place} depends on the values of {' and '.join(data)}")
            return "?"
        size = reduced(self._filled(size), self.known)
        return size.payload if size.kind is Kind.CONST else formula(size)


def _nested(value: list[Any], sort: Sort) -> Any:
    return [tuple(part) for part in value] if sort.is_seq and sort is not INDEX else tuple(value)
