"""The normal form that proofs, the evaluator and the compiler start from.

Calls are unfolded, operations on whole sequences and tensors are spelt out, reads of a sequence or tensor
that is given by a formula become that formula, and integers become polynomials. No rule touches the
arithmetic of reals, so every rule also holds for floats. Rules forget where a term is undefined: collect
`conditions` first. Here x // 0 is 0, x % 0 is x, and a list is 0 past its ends.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

from opsem.spec import polynomials
from opsem.spec.polynomials import as_term, difference, follows, polynomial
from opsem.spec.sorts import BOOL, INDEX, INT, REAL, Sort
from opsem.spec.terms import (
    BINDERS,
    FALSE,
    FOLDS,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    apply,
    bind,
    const,
    contains,
    make,
    rewrite_with,
    sort_of,
    substitute,
    subterms,
    variable,
    zero_of,
)

BITWISE = {"bit_and": operator.and_, "bit_or": operator.or_, "xor": operator.xor}
"""On integers in two's complement, with as many bits as it takes."""

MOST_AXES = 64
"""Folds of integers and booleans over at most this many positions are written out."""


@lru_cache(maxsize=1 << 16)
def simplify(term: Term, store: bool = False, folded: bool = False) -> Term:
    """With `store`, a closed tensor that holds a fold stays a node of its own, to be computed once.

    With `folded`, a call of an `@abstraction` stays a call unless the rank of its first shape is known.
    """
    if not term.args and term.kind is not Kind.CALL:
        return term
    if term.kind is Kind.LAMBDA:
        return bind(term.variables, simplify(term.body, store, folded), build)
    args = tuple(simplify(arg, store, folded) for arg in term.args)
    if term.kind is Kind.CALL and not (folded and term.payload[0].opaque):
        return unfold(make(Kind.CALL, term.sort, args, term.payload), store, folded)
    if term.kind in BINDERS and args[1].sort.parts[:-1] == (INDEX,):
        shape, function = args
        args = shape, lam(INDEX, lambda i: call(function, point_of(i, shape)))
    if term.kind is Kind.TENSOR:
        return build(term.kind, term.sort, args, store or None)
    return build(term.kind, term.sort, args, None if term.kind is Kind.PRODUCT else term.payload)


def unfold(term: Term, store: bool = False, folded: bool = True) -> Term:
    """The body of a call whose arguments are simplified."""
    trace, which = term.payload
    body = simplify(trace.meaning(which), store, folded)
    return replace(body, trace.at(term.args))


def build(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any = None) -> Term:
    """`make`, for simplified arguments and a simplified result."""
    rule = _RULES.get(kind)
    return (rule and rule(kind, sort, args, payload)) or make(kind, sort, args, payload)


def op(kind: Kind, *args: Term) -> Term:
    return build(kind, sort_of(kind, args), args)


def replace(term: Term, values: Mapping[Term, Term]) -> Term:
    return substitute(term, values, build)


def rewrite(term: Term, changes: Mapping[Term, Term]) -> Term:
    return rewrite_with(build, term, changes)


@lru_cache(maxsize=1 << 16)
def call(function: Term, *arguments: Term) -> Term:
    return apply(function, *arguments, build=build)


def lam(sort: Sort, body: Callable[[Term], Term]) -> Term:
    argument = variable("k", sort)
    return bind([argument], body(argument), build)


def over(kind: Kind, domain: Term, body: Callable[[Term], Term]) -> Term:
    """A binder over a count or a shape."""
    return op(kind, domain, lam(domain.sort, lambda point: body(point_of(point, domain))))


def point_of(point: Term, domain: Term) -> Term:
    """A point of a domain, spelt so that an index is as long as the shape."""
    return point if domain.sort is INT else sequence(length(domain), lambda k: at(point, k))


def sequence(count: Term, element: Callable[[Term], Term]) -> Term:
    return over(Kind.SEQ, count, element)


def length(seq: Term) -> Term:
    return op(Kind.LEN, seq)


def at(seq: Term, position: Term) -> Term:
    return op(Kind.AT, seq, position)


def minus(a: Term, b: Term) -> Term:
    return op(Kind.ADD, a, op(Kind.NEG, b))


def implies(a: Term, b: Term) -> Term:
    return op(Kind.OR, op(Kind.NOT, a), b)


@lru_cache(maxsize=1 << 12)
def inside(point: Term, domain: Term) -> Term:
    """That a position is below a count, or an index lies in a shape."""
    if domain.sort is INT:
        return op(Kind.AND, op(Kind.LE, ZERO, point), op(Kind.LT, point, domain))
    entries = over(Kind.ALL, length(domain), lambda k: inside(at(point, k), at(domain, k)))
    return op(Kind.AND, op(Kind.EQ, length(point), length(domain)), entries)


def entries(seq: Term) -> list[Term] | None:
    """The elements of a sequence whose length is a small number."""
    count = length(seq)
    if count.kind is Kind.CONST and 0 <= count.payload <= MOST_AXES:
        return [at(seq, const(k)) for k in range(count.payload)]
    return None


def _element(value: Term, point: Term) -> Term:
    if value.sort.is_scalar:
        return value
    return op(Kind.AT if value.sort.is_seq else Kind.READ, value, point)


def _extent(value: Term) -> Term:
    return op(Kind.LEN if value.sort.is_seq else Kind.SHAPE, value)


def _elementwise(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term:
    whole = next(arg for arg in args if arg.sort.parts)
    return sequence(
        length(whole), lambda k: build(kind, sort.element, tuple(_element(arg, k) for arg in args), payload)
    )


def _arithmetic(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    if sort.parts:
        return _elementwise(kind, sort, args, payload)
    if sort is not INT:
        return None
    if kind is Kind.MATH and payload in BITWISE:
        return _bitwise(payload, *args)
    if kind is Kind.MATH:
        a, b = (args[0], op(Kind.NEG, args[0])) if payload == "abs" else args
        return op(Kind.WHERE, op(Kind.LE, a, b), *((a, b) if payload == "minimum" else (b, a)))
    parts = [polynomial(arg) for arg in args]
    if kind is Kind.NEG:
        return as_term(polynomials.scaled(parts[0], -1))
    return as_term(polynomials.total(parts) if kind is Kind.ADD else polynomials.product(parts))


def _bitwise(name: str, a: Term, b: Term) -> Term:
    """All in terms of `&`. With a number that is arithmetic, on each run of its ones."""
    if name != "bit_and":  # a + b counts the bits that they share twice
        return op(Kind.ADD, a, b, op(Kind.MUL, const(-1 if name == "bit_or" else -2), _bitwise("bit_and", a, b)))
    a, b = sorted((a, b), key=lambda term: (term.kind is Kind.CONST, term.digest))
    if b.kind is not Kind.CONST:
        return a if a is b else make(Kind.MATH, INT, (a, b), name)
    if b.payload < 0:
        return minus(a, _bitwise(name, a, const(~b.payload)))
    runs = [(const(1 << run.start()), const(1 << len(run[0]))) for run in re.finditer("1+", f"{b.payload:b}"[::-1])]
    return op(Kind.ADD, ZERO, *[op(Kind.MUL, low, op(Kind.MOD, op(Kind.FLOORDIV, a, low), size)) for low, size in runs])


def _division(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    if sort.parts:
        return _elementwise(kind, sort, args, payload)
    a, b = args
    if b is ONE:
        quotient = a
    elif a is ZERO or b is ZERO:
        quotient = ZERO
    elif a.kind is Kind.CONST and b.kind is Kind.CONST:
        quotient = const(a.payload // b.payload)
    else:
        return None
    return quotient if kind is Kind.FLOORDIV else minus(a, op(Kind.MUL, quotient, b))


def _cast(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    (value,) = args
    if payload is None and value.kind is Kind.CONST and abs(value.payload) <= 2**53:
        return const(float(value.payload))
    return None


_HOLDS = {Kind.EQ: operator.eq, Kind.LT: operator.lt, Kind.LE: operator.le}


def _compare(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    a, b = args
    wholes = [arg for arg in args if arg.sort.parts]
    if wholes:
        extents = [_extent(whole) for whole in wholes]
        # A known length lets the comparison be written out.
        extent = next((extent for extent in extents if extent.kind is Kind.CONST), extents[0])
        each = over(Kind.ALL, extent, lambda k: op(kind, _element(a, k), _element(b, k)))
        return op(Kind.AND, op(Kind.EQ, *extents), each) if len(wholes) == 2 else each
    if a.sort is INT:
        gap = difference(a, b)
        return None if any(gap) else const(_HOLDS[kind](gap.get((), 0), 0))
    if all(arg.kind is Kind.CONST and not math.isnan(arg.payload) for arg in args):
        return const(_HOLDS[kind](a.payload, b.payload))
    return None


def _not(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    (a,) = args
    if a.kind is Kind.CONST:
        return const(not a.payload)
    return a.args[0] if a.kind is Kind.NOT else None


def _connective(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term:
    neutral, decisive = (TRUE, FALSE) if kind is Kind.AND else (FALSE, TRUE)
    parts = dict.fromkeys(part for arg in args for part in (arg.args if arg.kind is kind else (arg,)))
    parts.pop(neutral, None)
    if decisive in parts or any(part.kind is Kind.NOT and part.args[0] in parts for part in parts):
        return decisive
    return make(kind, BOOL, tuple(parts)) if len(parts) > 1 else next(iter(parts), neutral)


def _where(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    condition, a, b = args
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if sort.parts:
        extent = op(kind, condition, _extent(a), _extent(b))
        binder = Kind.SEQ if sort.is_seq else Kind.TENSOR
        return over(binder, extent, lambda k: op(kind, condition, _element(a, k), _element(b, k)))
    if condition.kind is Kind.NOT:
        return op(kind, condition.args[0], b, a)
    then, otherwise = _given(condition, a, 1), _given(condition, b, 2)
    return None if then is a and otherwise is b else op(kind, condition, then, otherwise)


@lru_cache(maxsize=1 << 14)
def _given(condition: Term, value: Term, branch: int) -> Term:
    """A tree of choices, without those that a known condition decides."""
    if value.kind is not Kind.WHERE and not (value.kind in _HOLDS and value.args[0].sort is INT):
        return value
    if value.kind is Kind.WHERE:
        holds = branch == 1 if value.args[0] is condition else follows(condition, branch == 1, value.args[0])
        if holds is not None:
            return _given(condition, value.args[1 if holds else 2], branch)
    args = tuple(_given(condition, arg, branch) for arg in value.args)
    return value if args == value.args else op(value.kind, *args)


def _slice(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term:
    seq, start, stop = args
    return sequence(minus(stop, start), lambda k: at(seq, op(Kind.ADD, k, start)))


def _length(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    (seq,) = args
    if seq.kind is Kind.LIST:
        return const(len(seq.args))
    if seq.kind is Kind.CALL and unfold(seq).kind is Kind.SEQ:
        seq = unfold(seq)
    return seq.args[0] if seq.kind is Kind.SEQ else None


def _at(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    seq, position = args
    if seq.kind is Kind.SEQ:
        return call(seq.args[1], position)
    if seq.kind is not Kind.LIST:
        return None
    if not (sort.is_scalar or seq.args):
        return None
    result = zero_of(sort) if sort.is_scalar else seq.args[-1]
    if position.kind is Kind.CONST:
        return seq.args[position.payload] if 0 <= position.payload < len(seq.args) else result
    for k in reversed(range(len(seq.args))):
        result = op(Kind.WHERE, op(Kind.EQ, position, const(k)), seq.args[k], result)
    return result


def _as_list(seq: Term) -> Term:
    known = entries(seq)
    if known is not None:
        return make(Kind.LIST, INDEX, tuple(known))
    return _spelt_out(seq)


def _spelt_out(seq: Term) -> Term:
    return seq if seq.kind in (Kind.SEQ, Kind.LIST) else sequence(length(seq), lambda k: at(seq, k))


def _coordinates(function: Term, rank: int) -> tuple[list[Term], Term]:
    """The body of a lambda of an index, with a variable for each axis."""
    axes = [variable(f"i{k}", INT) for k in range(rank)]
    return axes, call(function, make(Kind.LIST, INDEX, tuple(axes)))


def _tensor(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term:
    shape, function = _as_list(args[0]), args[1]
    if shape.kind is Kind.LIST and function.sort.parts[0] is INDEX:
        function = bind(*_coordinates(function, len(shape.args)), build)
    return make(kind, sort, (shape, function), payload)


def _shape(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    return args[0].args[0] if args[0].kind is Kind.TENSOR else None


@lru_cache(maxsize=1 << 12)
def _is_stored(tensor: Term) -> bool:
    if not tensor.payload or tensor.level:
        return False
    own = subterms([tensor.args[1]], lambda term: term.kind is not Kind.TENSOR)
    return any(term.kind in FOLDS and (term.sort is REAL or contains(term, Kind.READ)) for term in own)


def _read(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term:
    tensor, index = args
    if tensor.kind is not Kind.TENSOR or _is_stored(tensor):
        return make(kind, sort, (tensor, _as_list(index)))
    function = tensor.args[1]
    if function.sort.parts[0] is INDEX:
        return call(function, index)
    return call(function, *[at(index, const(k)) for k in range(len(function.variables))])


def _apply(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    return call(*args) if args[0].kind is Kind.LAMBDA else None


def _call(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term:
    ranks = [length(arg) for arg in args if arg.sort is INDEX]
    if ranks and ranks[0].kind is Kind.CONST:
        return unfold(make(kind, sort, args, payload))
    # With its lengths spelt out, a call learns of them when they are rewritten.
    return make(kind, sort, tuple(_spelt_out(arg) if arg.sort.is_seq else arg for arg in args), payload)


COMBINE = {Kind.SUM: (Kind.ADD, ZERO), Kind.PRODUCT: (Kind.MUL, ONE), Kind.ALL: (Kind.AND, TRUE)}


def _fold(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    domain, function = args
    if function.body is TRUE and kind is Kind.ALL:
        return TRUE
    if domain.sort is INDEX:
        sizes = entries(domain)
        if sizes is None:
            return make(kind, sort, (_as_list(domain), function))
        axes, body = _coordinates(function, len(sizes))
        for axis, size in reversed(list(zip(axes, sizes, strict=True))):
            body = op(kind, size, bind([axis], body, build))
        return body
    if domain.kind is not Kind.CONST or domain.payload > MOST_AXES or sort is REAL:
        return None
    if kind is Kind.ALL and _is_long_range(domain.payload, function):
        return None
    parts = [call(function, const(k)) for k in range(domain.payload)]
    if kind is Kind.MAX:
        return reduce(lambda a, b: build(Kind.MATH, sort, (a, b), "maximum"), parts) if parts else None
    combine, neutral = COMBINE[kind]
    return op(combine, neutral, *parts)


def _is_long_range(count: int, function: Term) -> bool:
    """Whether a ∀ is arithmetic on a coordinate, and too long to write out: nested ones would multiply."""
    (k,) = function.variables
    parts = [part for part in subterms([function.body], lambda part: k in part.free) if k in part.free]
    picks = (Kind.AT, Kind.WHERE)  # as a ∀ over axes does
    is_plain = all(part.kind is Kind.LAMBDA or (part.sort.is_scalar and part.kind not in picks) for part in parts)
    return is_plain and count > 1 and count * len(parts) > 16


def _every(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    return TRUE if args[0].body is TRUE else None


def _recurse(kind: Kind, sort: Sort, args: tuple[Term, ...], payload: Any) -> Term | None:
    return args[1] if args[0].kind is Kind.CONST and args[0].payload <= 0 else None


_RULES: dict[Kind, Callable[[Kind, Sort, tuple[Term, ...], Any], Term | None]] = {
    **dict.fromkeys((Kind.ADD, Kind.MUL, Kind.NEG, Kind.DIV, Kind.MATH), _arithmetic),
    **dict.fromkeys((Kind.FLOORDIV, Kind.MOD), _division),
    **dict.fromkeys(_HOLDS, _compare),
    **dict.fromkeys((Kind.AND, Kind.OR), _connective),
    **dict.fromkeys(FOLDS, _fold),
    Kind.CAST: _cast,
    Kind.NOT: _not,
    Kind.WHERE: _where,
    Kind.SLICE: _slice,
    Kind.LEN: _length,
    Kind.AT: _at,
    Kind.TENSOR: _tensor,
    Kind.SHAPE: _shape,
    Kind.READ: _read,
    Kind.APPLY: _apply,
    Kind.CALL: _call,
    Kind.EVERY: _every,
    Kind.RECURSE: _recurse,
}
