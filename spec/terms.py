"""The one term type: immutable, hash-consed, and unable to capture a variable.

A bound variable is named by its level: one more than the highest level that is free in its lambda.
So terms that differ only in the names of bound variables are the same object.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

from opsem.spec.errors import DefinitionError
from opsem.spec.sorts import BOOL, INT, REAL, Sort, function_of, seq_of, tensor_of
from opsem.spec.work import spend

_MAKING_WORK, _VISITING_WORK = 8, 1
"""Of making a node and of visiting one, each with what a caller typically does for it."""
_MOST_BITS = 14_000
"""Of an integer constant. Python will not write one of over 4,300 digits."""


class Kind(IntEnum):
    """Each kind with its arguments, and its payload after a semicolon."""

    VAR = auto()  # ; name
    BOUND = auto()  # ; level
    CONST = auto()  # ; a bool, int or float
    WITNESS = auto()  # ; a ∀. A value at which that ∀ fails, if it does. Only proofs make these.

    ADD = auto()  # a, b. Simplified integer sums and products may have more arguments.
    MUL = auto()
    NEG = auto()
    DIV = auto()  # reals
    FLOORDIV = auto()  # integers, rounding down
    MOD = auto()
    MATH = auto()  # operands; abs, maximum, minimum, pi, or the name of a real function in `primitives`
    CAST = auto()  # value; a dtype's name, or None for an integer that joins the values' own dtype

    EQ = auto()
    LT = auto()
    LE = auto()
    NOT = auto()
    AND = auto()  # any number of arguments; each guards those after it
    OR = auto()
    WHERE = auto()  # condition, then, otherwise

    LIST = auto()  # the elements of a sequence
    SEQ = auto()  # length, lambda of the position
    SLICE = auto()  # sequence, start, stop
    LEN = auto()
    AT = auto()  # sequence, position
    TENSOR = auto()  # shape, lambda of the index; True if worth storing, see `simplify`
    SHAPE = auto()
    READ = auto()  # tensor, index

    LAMBDA = auto()  # bound variables, then the body
    APPLY = auto()  # function, arguments
    CALL = auto()  # arguments; (a definition's Trace, which of its results)

    SUM = auto()  # domain, lambda. The domain is a count, or a shape whose indices are meant.
    PRODUCT = auto()  # ; POWER if it was written with **, whose count may not be negative
    MAX = auto()
    ALL = auto()
    EVERY = auto()  # lambda: ∀ over a whole sort
    RECURSE = auto()  # count, start, lambda of the step's number and the previous state


POWER = "power"
FOLDS = frozenset({Kind.SUM, Kind.PRODUCT, Kind.MAX, Kind.ALL})
BINDERS = FOLDS | {Kind.SEQ, Kind.TENSOR}
"""The kinds whose arguments are a domain and a lambda over it."""


class Term:
    """A node. Build one with `make`; equal terms are the same object."""

    __slots__ = ("__weakref__", "args", "digest", "free", "kind", "level", "payload", "sort")

    def __init__(self, kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> None:
        self.kind, self.sort, self.args, self.payload = kind, sort, args, payload
        self.free: frozenset[Term]
        self.level: int  # the highest level of a free bound variable; 0 in a closed term
        if kind is Kind.VAR or kind is Kind.BOUND:
            self.free, self.level = frozenset((self,)), payload if kind is Kind.BOUND else 0
        elif kind is Kind.LAMBDA:
            self.free = args[-1].free.difference(args[:-1])
            self.level = max([variable.level for variable in self.free], default=0)
        else:
            self.free = frozenset().union(*[arg.free for arg in args])
            self.level = max([arg.level for arg in args], default=0)
        # Unlike an address, this orders terms in the same way on every run.
        self.digest: int = hash((int(kind), _digest(payload), *[arg.digest for arg in args]))

    @property
    def variables(self) -> tuple[Term, ...]:
        """What a lambda binds."""
        return self.args[:-1]

    @property
    def body(self) -> Term:
        return self.args[-1]


def _digest(payload: Any) -> int:
    if payload is None:
        return 0
    return payload.digest if isinstance(payload, Term) else crc32(repr(payload).encode())


_interned: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()
_interning = RLock()  # a weak dictionary's `setdefault` is not atomic


def make(kind: Kind, sort: Sort, args: tuple[Term, ...] = (), payload: Any = None) -> Term:
    """The node exactly as given."""
    spend(_MAKING_WORK)
    # 0.0 and -0.0 are equal as keys, and NaN is not equal to itself.
    key = (kind, sort, args, payload.hex() if type(payload) is float else payload)
    term = _interned.get(key)
    if term is None:
        made = Term(kind, sort, args, payload)
        with _interning:
            term = _interned.setdefault(key, made)
    return term


type Builder = Callable[[Kind, Sort, tuple[Term, ...], Any], Term]


def variable(name: str, sort: Sort) -> Term:
    """A new variable, distinct from every other of its name."""
    return Term(Kind.VAR, sort, (), name)


def const(value: bool | int | float) -> Term:
    if type(value) is int and value.bit_length() > _MOST_BITS:
        raise DefinitionError(f"an integer constant has {value.bit_length():,} bits, and the most is {_MOST_BITS:,}")
    return make(Kind.CONST, {bool: BOOL, int: INT, float: REAL}[type(value)], (), value)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)


def zero_of(sort: Sort) -> Term:
    return const({BOOL: False, INT: 0, REAL: 0.0}[sort])


_SORTS: dict[Kind, Callable[[tuple[Term, ...]], Sort]] = {
    **dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE, Kind.NOT, Kind.AND, Kind.OR, Kind.EVERY), lambda _: BOOL),
    **dict.fromkeys((Kind.AT, Kind.READ, Kind.APPLY), lambda args: args[0].sort.element),
    **dict.fromkeys(FOLDS, lambda args: args[1].sort.element),
    Kind.WHERE: lambda args: args[1].sort,
    Kind.RECURSE: lambda args: args[1].sort,
    Kind.LEN: lambda _: INT,
    Kind.SHAPE: lambda _: seq_of(INT),
    Kind.LIST: lambda args: seq_of(args[0].sort if args else INT),
    Kind.SEQ: lambda args: seq_of(args[1].sort.element),
    Kind.TENSOR: lambda args: tensor_of(args[1].sort.element),
}


def sort_of(kind: Kind, args: tuple[Term, ...]) -> Sort:
    """The sort of a node that has no payload to say otherwise."""
    rule = _SORTS.get(kind)
    if rule is not None:
        return rule(args)
    return next((arg.sort for arg in args if arg.sort.parts), args[0].sort)


def node(kind: Kind, *args: Term, payload: Any = None) -> Term:
    """`make`, with the sort inferred."""
    return make(kind, sort_of(kind, args), args, payload)


def bind(variables: Sequence[Term], body: Term, build: Builder = make) -> Term:
    """The lambda that binds `variables` in `body`."""
    return _lambda(variables, body, {}, build, {})


def substitute(term: Term, values: Mapping[Term, Term], build: Builder = make) -> Term:
    """Replace variables, all at once. `build` remakes each node that changes."""
    return _substitute(term, values, build, {})


_Remade = dict[tuple[Term, frozenset[tuple[Term, Term]]], Term]
"""Each lambda under the values that reach it. Without this, one that several binders share is remade under each."""


def _substitute(term: Term, values: Mapping[Term, Term], build: Builder, remade: _Remade) -> Term:
    done = dict(values)
    replaced = frozenset(values)

    def visit(term: Term) -> Term:
        if replaced.isdisjoint(term.free):
            return term
        result = done.get(term)
        if result is None:
            if term.kind is Kind.LAMBDA:
                inside = {old: new for old, new in values.items() if old in term.free}
                key = term, frozenset(inside.items())
                result = remade[key] = remade.get(key) or _lambda(term.variables, term.body, inside, build, remade)
            else:
                result = build(term.kind, term.sort, tuple([visit(arg) for arg in term.args]), term.payload)
            done[term] = result
        return result

    return visit(term)


def _lambda(
    variables: Sequence[Term], body: Term, values: Mapping[Term, Term], build: Builder, remade: _Remade
) -> Term:
    outside = body.free.difference(variables)
    base = max([values.get(free, free).level for free in outside], default=0)
    bound = [make(Kind.BOUND, old.sort, (), base + k) for k, old in enumerate(variables, 1)]
    renamed = {old: new for old, new in zip(variables, bound, strict=True) if old is not new}
    if renamed or values:
        body = _substitute(body, {**values, **renamed}, build, remade)
    result = make(Kind.LAMBDA, function_of(*[old.sort for old in bound], body.sort), (*bound, body))
    # `build` may have dropped the variable that set the level.
    return result if result.level == base else _lambda(bound, body, {}, build, remade)


def apply(function: Term, *arguments: Term, build: Builder = make) -> Term:
    """The body of a lambda at the given arguments."""
    return substitute(function.body, dict(zip(function.variables, arguments, strict=True)), build)


def with_args(term: Term, args: tuple[Term, ...], build: Builder = make) -> Term:
    """The same node over other arguments."""
    if args == term.args:
        return term
    if term.kind is Kind.LAMBDA:
        return bind(term.variables, args[-1], build)
    return build(term.kind, term.sort, args, term.payload)


def rewrite_with(build: Builder, term: Term, changes: Mapping[Term, Term]) -> Term:
    """Replace whole subterms. Neither they nor their replacements may have a free bound variable."""
    done = dict(changes)

    def visit(term: Term) -> Term:
        if term not in done:
            rebuilt = with_args(term, tuple([visit(arg) for arg in term.args]), build)
            done[term] = changes.get(rebuilt, rebuilt)
        return done[term]

    return visit(term) if changes else term


def subterms(roots: Iterable[Term], enter: Callable[[Term], bool] = lambda _: True) -> Iterator[Term]:
    """Each node once, after its arguments. The arguments of a node that fails `enter` are skipped."""
    seen: set[Term] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, finished = stack.pop()
        if finished:
            yield term
        elif term not in seen:
            seen.add(term)
            stack.append((term, True))
            if term.args and enter(term):
                stack.extend([(arg, False) for arg in reversed(term.args)])
    spend(_VISITING_WORK * len(seen))


def outside_binders(*roots: Term) -> list[Term]:
    return list(subterms(roots, lambda part: part.kind is not Kind.LAMBDA))


def contains(term: Term, *kinds: Kind) -> bool:
    return any(part.kind in kinds for part in subterms([term]))


def conjuncts(*claims: Term) -> tuple[Term, ...]:
    """What the claims say together: each part once, in order, with no AND left at the top."""
    found: dict[Term, None] = {}
    for claim in claims:
        if claim.kind is Kind.AND:
            found.update(dict.fromkeys(conjuncts(*claim.args)))
        elif claim is not TRUE:
            found[claim] = None
    return tuple(found)
