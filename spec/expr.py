"""`Expr`: the symbolic value that a definition holds, with Python's operators and their sort checks."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from opsem.spec.errors import DefinitionError
from opsem.spec.sorts import BOOL, INDEX, INT, REAL, Sort, seq_of, tensor_of
from opsem.spec.terms import ONE, POWER, ZERO, Kind, Term, apply, bind, const, make, node, variable
from opsem.spec.traces import Requirement, record, top_recorder, under_binder


class Expr:
    """A symbolic boolean, integer, real, sequence, tensor or function."""

    __slots__ = ("term",)
    __array_priority__ = 1_000  # a NumPy scalar on the left defers to us

    def __init__(self, term: Term) -> None:
        self.term = term

    @property
    def shape(self) -> Expr:
        if not self.term.sort.is_tensor:
            raise DefinitionError(f"only a tensor has a shape and a rank, but {describe(self.term)}")
        return Expr(node(Kind.SHAPE, self.term))

    @property
    def rank(self) -> Expr:
        return self.shape.len

    @property
    def len(self) -> Expr:
        if not self.term.sort.is_seq:
            raise DefinitionError(f"only a sequence has .len (a tensor has .rank), but {describe(self.term)}")
        return Expr(node(Kind.LEN, self.term))

    def dims(self, rank: int) -> tuple[Expr, ...]:
        """Require this rank, and give the size of each axis."""
        shape = self if self.term.sort is INDEX else self.shape
        record(Requirement((shape.len == rank).term, f"{self} has rank {rank}"), top_recorder("dims"))
        return tuple(shape[k] for k in range(rank))

    def __getitem__(self, key: Any) -> Expr:
        if self.term.sort.is_tensor:
            if isinstance(key, slice) or (type(key) is tuple and any(isinstance(k, slice) for k in key)):
                raise DefinitionError("a tensor cannot be sliced: write tensor(shape, lambda i: x[i + start])")
            index = lift(key)
            return Expr(node(Kind.READ, self.term, lift([key] if index.sort is INT else key, INDEX)))
        size = self.len

        def position(k: Any) -> Term:
            return lift(size - (-k) if isinstance(k, int) and k < 0 else k, INT)

        if not isinstance(key, slice):
            return Expr(node(Kind.AT, self.term, position(key)))
        if key.step is not None:
            raise DefinitionError("a slice takes no step: write sequence(n, lambda k: s[start + k * step])")
        start = ZERO if key.start is None else position(key.start)
        return Expr(node(Kind.SLICE, self.term, start, size.term if key.stop is None else position(key.stop)))

    def __call__(self, *arguments: Any) -> Expr:
        sort = self.term.sort
        if not sort.is_function or len(arguments) != len(sort.parts) - 1:
            raise DefinitionError(f"{describe(self.term)}, so it cannot take {len(arguments)} arguments")
        return Expr(node(Kind.APPLY, self.term, *map(lift, arguments, sort.parts[:-1], strict=True)))

    def __add__(self, other: Any) -> Expr:
        return arithmetic(Kind.ADD, self, other)

    def __radd__(self, other: Any) -> Expr:
        return arithmetic(Kind.ADD, other, self)

    def __sub__(self, other: Any) -> Expr:
        return elementwise(lambda a, b: node(Kind.ADD, a, node(Kind.NEG, b)), self, other)

    def __rsub__(self, other: Any) -> Expr:
        return Expr(lift(other)) - self

    def __mul__(self, other: Any) -> Expr:
        return arithmetic(Kind.MUL, self, other)

    def __rmul__(self, other: Any) -> Expr:
        return arithmetic(Kind.MUL, other, self)

    def __truediv__(self, other: Any) -> Expr:
        return arithmetic(Kind.DIV, self, other, of=REAL)

    def __rtruediv__(self, other: Any) -> Expr:
        return arithmetic(Kind.DIV, other, self, of=REAL)

    def __floordiv__(self, other: Any) -> Expr:
        return arithmetic(Kind.FLOORDIV, self, other, of=INT)

    def __rfloordiv__(self, other: Any) -> Expr:
        return arithmetic(Kind.FLOORDIV, other, self, of=INT)

    def __mod__(self, other: Any) -> Expr:
        return arithmetic(Kind.MOD, self, other, of=INT)

    def __rmod__(self, other: Any) -> Expr:
        return arithmetic(Kind.MOD, other, self, of=INT)

    def __neg__(self) -> Expr:
        return arithmetic(Kind.NEG, self)

    def __abs__(self) -> Expr:
        return arithmetic(Kind.MATH, self, payload="abs")

    def __pow__(self, exponent: Any) -> Expr:
        if isinstance(exponent, int) and 0 < exponent <= 16:
            return reduce(Expr.__mul__, [self] * exponent)
        if lift(exponent).sort is not INT:
            raise DefinitionError("** takes a natural exponent: write sqrt(x), or exp(y * log(x))")
        return each(self, lambda base: binder(Kind.PRODUCT, exponent, lambda _: base, POWER))

    def __rpow__(self, base: Any) -> Expr:
        return Expr(lift(base)) ** self

    def __eq__(self, other: Any) -> Expr:  # type: ignore[override]
        return _compare(Kind.EQ, self, other)

    def __ne__(self, other: Any) -> Expr:  # type: ignore[override]
        return ~_compare(Kind.EQ, self, other)

    def __lt__(self, other: Any) -> Expr:
        return _compare(Kind.LT, self, other)

    def __le__(self, other: Any) -> Expr:
        return _compare(Kind.LE, self, other)

    def __gt__(self, other: Any) -> Expr:
        return _compare(Kind.LT, other, self)

    def __ge__(self, other: Any) -> Expr:
        return _compare(Kind.LE, other, self)

    def __and__(self, other: Any) -> Expr:
        return _connect(Kind.AND, self, other)

    def __rand__(self, other: Any) -> Expr:
        return _connect(Kind.AND, other, self)

    def __or__(self, other: Any) -> Expr:
        return _connect(Kind.OR, self, other)

    def __ror__(self, other: Any) -> Expr:
        return _connect(Kind.OR, other, self)

    def __xor__(self, other: Any) -> Expr:
        return self != other if self.term.sort is BOOL else arithmetic(Kind.MATH, self, other, of=INT, payload="xor")

    def __rxor__(self, other: Any) -> Expr:
        return Expr(lift(other)) ^ self

    def __lshift__(self, places: Any) -> Expr:
        return arithmetic(Kind.MUL, self, _power_of_two(places), of=INT)

    def __rlshift__(self, number: Any) -> Expr:
        return Expr(lift(number)) << self

    def __rshift__(self, places: Any) -> Expr:
        return self // _power_of_two(places)

    def __rrshift__(self, number: Any) -> Expr:
        return Expr(lift(number)) >> self

    def __invert__(self) -> Expr:
        return _connect(Kind.NOT, self)

    if not TYPE_CHECKING:  # a type checker would then accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"a symbolic value has no {name!r}: it has shape, rank, len and dims(n), "
                "and the rest is written with words such as tensor, sum_over and exp from opsem.spec"
            )

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            f"Python's if, and, or, not, min, max and a < b < c need the truth of `{self}`, which is symbolic: "
            "write where(condition, a, b), (p) & (q), (p) | (q), ~(p), minimum(a, b) or maximum(a, b)"
        )

    def __index__(self) -> NoReturn:
        raise DefinitionError(
            f"range, int, the math module and list indices need the value of `{self}`, which is symbolic: write "
            "sum_over(n, lambda k: ...), for_all(n, lambda k: ...), sequence(n, lambda k: ...), or use exp "
            "and its kin from opsem.spec"
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DefinitionError(
            f"NumPy needs the value of `{self}`, which is symbolic: use exp, sum_over and their kin from opsem.spec. "
            "To index an array, pass it to a definition of your own, and index it there"
        )

    def __iter__(self) -> Iterator[Expr]:
        raise DefinitionError(
            f"`{self}` has a symbolic length, so Python cannot loop over it or unpack it: write x.dims(rank), "
            "join(a, b), sum_over(n, lambda k: ...) or for_all(n, lambda k: ...)"
        )

    def __len__(self) -> NoReturn:
        raise DefinitionError(f"len() needs a number, but `{self}` is symbolic: write s.len, or x.rank")

    def __repr__(self) -> str:
        return repr(self.term)


def describe(term: Term) -> str:
    return f"`{term}` is {'an' if term.sort is INT else 'a'} {term.sort}"


def lift(value: Any, sort: Sort | None = None) -> Term:
    """The term for a Python value, of the given sort if there is one."""
    if isinstance(value, Expr):
        term = value.term
    elif isinstance(value, bool):
        term = const(value)
    elif isinstance(value, numbers.Integral):
        term = const(int(value))
    elif isinstance(value, numbers.Rational):
        term = node(Kind.DIV, lift(value.numerator, REAL), lift(value.denominator, REAL))
    elif isinstance(value, numbers.Real):
        term = const(float(value))
    elif isinstance(value, list | tuple):
        items = unify([lift(item) for item in value])
        term = node(Kind.LIST, *items)
    elif callable(value) and sort is not None and sort.is_function:
        term = function(sort.parts[:-1], lambda *arguments: Expr(lift(value(*arguments), sort.element)))
    else:
        raise DefinitionError(f"a {type(value).__name__} has no meaning in a definition: {value!r:.60}")
    return term if sort is None else convert(term, sort)


def convert(term: Term, sort: Sort) -> Term:
    """Only integers change sort without being asked: they become reals."""
    if term.sort is sort:
        return term
    if term.sort is INT and sort is REAL:
        exact = term.kind is Kind.CONST and abs(term.payload) <= 2**53
        return const(float(term.payload)) if exact else make(Kind.CAST, REAL, (term,))
    if term.sort.parts == (INT,) and sort.parts == (REAL,) and term.sort.name == sort.name:
        return each(Expr(term), lambda part: Expr(lift(part, REAL))).term
    raise DefinitionError(f"expected {'an' if sort is INT else 'a'} {sort}, but {describe(term)}")


def first_order(term: Term) -> Term:
    if term.sort.is_function:
        raise DefinitionError(f"a function can only be applied or passed on, but {describe(term)}")
    return term


def unify(terms: Sequence[Term]) -> list[Term]:
    """The terms, converted to one sort."""
    widest = max(terms, key=lambda term: REAL in (term.sort, *term.sort.parts), default=ONE).sort
    return [convert(first_order(term), widest) for term in terms]


def function(sorts: Sequence[Sort], body: Callable[..., Any]) -> Term:
    """Run a Python function on new variables, and bind them."""
    variables = [variable("i" if sort is INDEX else "k", sort) for sort in sorts]
    with under_binder():
        return bind(variables, first_order(lift(body(*map(Expr, variables)))))


def binder(kind: Kind, domain: Any, body: Callable[[Expr], Any], payload: str | None = None) -> Expr:
    over = lift(domain)
    if over.sort not in (INT, INDEX):
        raise DefinitionError(f"expected a count or a shape to range over, but {describe(over)}")
    if isinstance(body, FunctionType) and body.__code__.co_argcount - len(body.__defaults__ or ()) > 1:
        raise DefinitionError("the function gets one index, not one for each axis: write lambda i: x[i[0], i[1]]")
    bound = function([over.sort], body)
    allowed = {Kind.ALL: (BOOL,), Kind.TENSOR: (BOOL, INT, REAL)}.get(kind, (INT, REAL))
    if kind is not Kind.SEQ and bound.body.sort not in allowed:
        found = apply(bound, variable("i", over.sort))
        raise DefinitionError(f"each element must be {' or '.join(map(str, allowed))}, but {describe(found)}")
    return Expr(node(kind, over, bound, payload=payload))


def each(whole: Expr, change: Callable[[Expr], Any]) -> Expr:
    """The scalar changed, or each element of the sequence or tensor."""
    if whole.term.sort.is_tensor:
        return binder(Kind.TENSOR, whole.shape, lambda i: change(whole[i]))
    if whole.term.sort.is_seq:
        return binder(Kind.SEQ, whole.len, lambda k: change(whole[k]))
    return Expr(lift(change(whole)))


def _numbers(operands: Sequence[Any], of: Sort | None = None) -> list[Term]:
    """Numbers, and sequences and tensors of them, all with one sort of element."""
    terms = [lift(operand) for operand in operands]
    elements = [term.sort.element if term.sort.parts else term.sort for term in terms]
    for term, element in zip(terms, elements, strict=True):
        if element not in (INT, REAL) or term.sort.is_function:
            hint = ": write where(condition, 1, 0)" if element is BOOL else ""
            raise DefinitionError(f"expected a number, but {describe(term)}{hint}")
        if of is INT and element is REAL:
            raise DefinitionError(f"//, %, ^ and shifts take integers, but {describe(term)}")
    element = of or (REAL if REAL in elements else INT)
    if element is INT:
        return terms
    return [
        term if was is REAL else each(Expr(term), lambda part: Expr(lift(part, REAL))).term
        for term, was in zip(terms, elements, strict=True)
    ]


def elementwise(combine: Callable[..., Term], *operands: Any, of: Sort | None = None) -> Expr:
    terms = _numbers(operands, of)
    tensors = [term for term in terms if term.sort.is_tensor]
    if not tensors:
        return Expr(combine(*terms))
    if any(term.sort.parts and term is not tensors[0] for term in terms):
        raise DefinitionError(
            "arithmetic on a whole tensor takes a scalar: for two tensors write ops.add(x, y) and its kin, "
            "which broadcast, or tensor(x.shape, lambda i: x[i] + y[i])"
        )
    return each(Expr(tensors[0]), lambda part: Expr(combine(*[part.term if t.sort.parts else t for t in terms])))


def arithmetic(kind: Kind, *operands: Any, of: Sort | None = None, payload: str | None = None) -> Expr:
    return elementwise(lambda *terms: node(kind, *terms, payload=payload), *operands, of=of)


def _compare(kind: Kind, left: Any, right: Any) -> Expr:
    if isinstance(right, list | tuple) and not right and left.term.sort.is_seq:
        right = Expr(make(Kind.LIST, left.term.sort)) if left.term.sort.element.is_scalar else right
    a, b = lift(left), lift(right)
    if kind is not Kind.EQ or a.sort is not b.sort or a.sort.is_function:
        a, b = _numbers([Expr(a), Expr(b)])
    if a.sort.parts and b.sort.parts and a.sort is not b.sort:
        raise DefinitionError(f"these cannot be compared: {describe(a)}, and {describe(b)}")
    return Expr(node(kind, a, b))


def _power_of_two(places: Any) -> Expr:
    if isinstance(places, int) and places >= 0:
        return Expr(const(1 << places))
    return each(Expr(lift(places)), Expr(const(2)).__pow__)


def _connect(kind: Kind, *operands: Any) -> Expr:
    terms = [lift(operand) for operand in operands]
    if kind is Kind.NOT and terms[0].sort in (seq_of(BOOL), tensor_of(BOOL)):
        return each(operands[0], Expr.__invert__)
    if all(INT in (term.sort, *term.sort.parts[-1:]) for term in terms):  # bit by bit, in two's complement
        if kind is Kind.NOT:
            return -Expr(terms[0]) - 1
        return arithmetic(Kind.MATH, *operands, payload="bit_and" if kind is Kind.AND else "bit_or")
    for term in terms:
        if term.sort is not BOOL:
            raise DefinitionError(
                f"&, | and ~ take booleans, or else only integers, but {describe(term)}: "
                "put each comparison in brackets, as in (a < b) & (b < c)"
            )
    return Expr(node(kind, *terms))
