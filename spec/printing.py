"""Terms as the formulas that a reader expects.

Operators bind as Python's do. `⇒` binds more loosely than `or`, and a binder reaches as far right as it can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count

from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import ZERO, Kind, Term, apply, const, node, variable, zero_of

_BINDER, _OR, _AND, _NOT, _COMPARE, _ADD, _MUL, _SIGN, _POWER, _ATOM = range(10)
_Text = tuple[str, int]
"""A formula, and how tightly it holds together."""


def formula(term: Term, taken: Iterable[str] = ()) -> str:
    """No bound variable gets a name that is `taken`."""
    return _Printer(term, taken).text(term)


def equations(name: str, term: Term, taken: Iterable[str] = ()) -> list[str]:
    """Lines that define a name: its shape or length, and then its entries."""
    printer = _Printer(term, taken)
    lines = []
    if term.kind is Kind.LAMBDA:
        names, term = printer.open(term)
        name = f"{name}({names})"
    while term.kind in (Kind.TENSOR, Kind.SEQ):
        lines.append(f"{name}.{'len' if term.kind is Kind.SEQ else 'shape'} = {printer.text(term.args[0])}")
        names, term = printer.open(term.args[1], "ij" if term.kind is Kind.TENSOR else "")
        name = f"{name}[{names or '()'}]"
    return [*lines, f"{name} = {printer.text(term)}"]


class _Printer:
    def __init__(self, root: Term, taken: Iterable[str]) -> None:
        self.taken = [*taken, *[free.payload for free in root.free]]
        self.witnesses: dict[Term, str] = {}

    def text(self, term: Term, context: int = _BINDER) -> str:
        text, tightness = _RULES[term.kind](self, term, *term.args)
        return f"({text})" if tightness < context else text

    def listed(self, terms: tuple[Term, ...]) -> str:
        return ", ".join(map(self.text, terms))

    def fresh(self, term: Term, preferred: str = "") -> str:
        letters = preferred + ("ijtuv" if term.sort is INDEX else "kmpqr" if term.sort is INT else "abcd")
        names = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
        self.taken.append(next(name for name in names if name not in self.taken))
        return str(self.taken[-1])

    def open(self, function: Term, preferred: str = "") -> tuple[str, Term]:
        named = [variable(self.fresh(bound, preferred), bound.sort) for bound in function.variables]
        return ", ".join(name.payload for name in named), apply(function, *named)

    def close(self, names: str) -> None:
        for name in filter(None, names.split(", ")):
            self.taken.remove(name)

    def bound(self, function: Term, template: str, domain: Term | None = None) -> str:
        over = self.text(domain, _ADD) if domain else ""
        names, body = self.open(function)
        text = template.format(names=names or "()", over=over, body=self.text(body))
        self.close(names)
        return text


def _constant(printer: _Printer, term: Term) -> _Text:
    text = repr(term.payload)
    text = text.removesuffix(".0") if text != "-0.0" else text
    return text, _SIGN if text.startswith("-") else _ATOM


def _witness(printer: _Printer, term: Term) -> _Text:
    if term not in printer.witnesses:
        printer.witnesses[term] = printer.fresh(term) + "₀"
    return printer.witnesses[term], _ATOM


def _negated(term: Term) -> Term | None:
    """b, if the term is written -b."""
    if term.kind is Kind.NEG:
        return term.args[0]
    lead, *rest = term.args if term.kind is Kind.MUL else (term,)
    if lead.kind is not Kind.CONST or lead.sort is not INT or lead.payload >= 0:
        return None
    factors = rest if rest and lead.payload == -1 else [const(-lead.payload), *rest]
    return node(Kind.MUL, *factors) if len(factors) > 1 else factors[0]


def _add(printer: _Printer, term: Term, *parts: Term) -> _Text:
    # Only integers may change their order: floats round.
    first, *rest = sorted(parts, key=lambda part: bool(_negated(part))) if term.sort is INT else parts
    text = printer.text(first, _ADD)
    for part in rest:
        subtracted = _negated(part)
        text += f" - {printer.text(subtracted, _MUL)}" if subtracted else f" + {printer.text(part, _MUL)}"
    return text, _ADD


def _multiply(printer: _Printer, term: Term, first: Term, *rest: Term) -> _Text:
    if first is const(-1):
        first, rest = node(Kind.NEG, rest[0]), rest[1:]
    if not rest:
        return printer.text(first), _SIGN
    if all(factor is first for factor in rest):
        return f"{printer.text(first, _ATOM)} ** {len(rest) + 1}", _POWER
    return _infix("*", _MUL)(printer, term, first, *rest)


def _infix(symbol: str, tightness: int) -> Callable[..., _Text]:
    def rule(printer: _Printer, term: Term, first: Term, *rest: Term) -> _Text:
        left = tightness + (tightness == _COMPARE)
        parts = [printer.text(first, left), *[printer.text(part, tightness + 1) for part in rest]]
        return f" {symbol} ".join(parts), tightness

    return rule


_ORDERS = {Kind.LT: "<", Kind.LE: "<="}
_RELATIONS = {**_ORDERS, Kind.EQ: "=="}


def _relation(printer: _Printer, term: Term, a: Term, b: Term) -> _Text:
    if a.kind is Kind.CONST and b.kind is not Kind.CONST:
        return _infix(_RELATIONS[term.kind].replace("<", ">"), _COMPARE)(printer, term, b, a)
    return _infix(_RELATIONS[term.kind], _COMPARE)(printer, term, a, b)


def _not(printer: _Printer, term: Term, claim: Term) -> _Text:
    if claim.kind is Kind.EQ:
        return _infix("!=", _COMPARE)(printer, claim, *claim.args)
    if claim.kind is Kind.ALL and claim.args[1].body.kind is Kind.NOT:
        over = printer.text(claim.args[0], _ADD)
        names, body = printer.open(claim.args[1])
        text = f"∃({names} < {over}) {printer.text(body.args[0])}"
        printer.close(names)
        return text, _BINDER
    return f"not {printer.text(claim, _ATOM)}", _NOT


def _and(printer: _Printer, term: Term, *parts: Term) -> _Text:
    if len(parts) == 2 and all(part.kind in _ORDERS for part in parts) and parts[0].args[1] is parts[1].args[0]:
        low, middle, high = [printer.text(side, _ADD) for side in (*parts[0].args, parts[1].args[1])]
        return f"{low} {_ORDERS[parts[0].kind]} {middle} {_ORDERS[parts[1].kind]} {high}", _COMPARE
    return " and ".join(printer.text(part, _AND) for part in parts), _AND


def _or(printer: _Printer, term: Term, *parts: Term) -> _Text:
    if len(parts) == 2 and parts[0].kind is Kind.NOT and parts[0].args[0].kind is not Kind.EQ:
        return f"{printer.text(parts[0].args[0], _AND)} ⇒ {printer.text(parts[1], _AND)}", _BINDER
    return " or ".join(printer.text(part, _OR) for part in parts), _OR


def _where(printer: _Printer, term: Term, test: Term, a: Term, b: Term) -> _Text:
    if term.sort is INT and test.kind in _ORDERS and test.args in ((a, b), (b, a)):
        return f"{'minimum' if test.args[0] is a else 'maximum'}({printer.listed(test.args)})", _ATOM
    return f"where({printer.listed(term.args)})", _ATOM


def _cast(printer: _Printer, term: Term, value: Term) -> _Text:
    if term.payload is None:
        return _RULES[value.kind](printer, value, *value.args)
    return f"{term.payload}({printer.text(value)})", _ATOM


def _position(printer: _Printer, seq: Term, k: Term) -> str:
    """`s.len - 1` is written -1, as it is typed. A position that really is negative is never written so."""
    back = _negated(k.args[1]) if k.kind is Kind.ADD and k.args[:-1] == (node(Kind.LEN, seq),) else None
    if back and back.kind is Kind.CONST and back.payload > 0:
        return f"-{back.payload}"
    text = printer.text(k)
    return f"0 - {text[1:]}" if text.startswith("-") and text[1:].isdigit() else text


def _slice(printer: _Printer, term: Term, seq: Term, start: Term, stop: Term) -> _Text:
    first = "" if start is ZERO else _position(printer, seq, start)
    last = "" if stop is node(Kind.LEN, seq) else _position(printer, seq, stop)
    return f"{printer.text(seq, _ATOM)}[{first}:{last}]", _ATOM


def _length(printer: _Printer, term: Term, seq: Term) -> _Text:
    if seq.kind is Kind.SHAPE:
        return f"{printer.text(seq.args[0], _ATOM)}.rank", _ATOM
    return f"{printer.text(seq, _ATOM)}.len", _ATOM


def _shape(printer: _Printer, term: Term, tensor: Term) -> _Text:
    if tensor.kind is Kind.TENSOR:
        return _RULES[tensor.args[0].kind](printer, tensor.args[0], *tensor.args[0].args)
    return f"{printer.text(tensor, _ATOM)}.shape", _ATOM


def _entry(printer: _Printer, term: Term, whole: Term, point: Term) -> _Text:
    if term.kind is Kind.AT:
        key = _position(printer, whole, point)
    else:
        key = (printer.listed(point.args) or "()") if point.kind is Kind.LIST else printer.text(point)
    return f"{printer.text(whole, _ATOM)}[{key}]", _ATOM


def _arguments(printer: _Printer, args: tuple[Term, ...]) -> Iterator[str]:
    """All the results of one call, in order, are written `*f(x)`."""
    while args:
        first, used = args[0], 1
        if first.kind is Kind.CALL and (trace := first.payload[0]).is_tuple:
            whole = [(Kind.CALL, first.args, (trace, which)) for which in range(len(trace.results))]
            if [(arg.kind, arg.args, arg.payload) for arg in args[: len(whole)]] == whole:
                used = len(whole)
        yield printer.text(first) if used == 1 else f"*{printer.text(first).removesuffix('[0]')}"
        args = args[used:]


def _call(printer: _Printer, term: Term, *args: Term) -> _Text:
    trace, which = term.payload
    options = [f"{name}={value!r}" for name, value in trace.options.items()]
    text = f"{trace}({', '.join([*_arguments(printer, args), *options])})"
    return (f"{text}[{which}]" if trace.is_tuple else text), _ATOM


def _binder(template: str, tightness: int = _BINDER) -> Callable[..., _Text]:
    return lambda printer, term, domain, function: (printer.bound(function, template, domain), tightness)


def _sum(printer: _Printer, term: Term, domain: Term, function: Term) -> _Text:
    over = printer.text(domain, _ADD)
    names, body = printer.open(function)
    guards = []
    while body.kind is Kind.WHERE and body.args[2] is zero_of(body.sort):
        guard, body = body.args[:2]
        guards.append(guard)
    only = f" if {' and '.join(printer.text(guard, _AND) for guard in guards)}" if guards else ""
    text = f"Σ({names} < {over}{only}) {printer.text(body)}"
    printer.close(names)
    return text, _BINDER


def _product(printer: _Printer, term: Term, domain: Term, function: Term) -> _Text:
    if domain.sort is INT and domain.kind is not Kind.CONST and function.variables[0] not in function.body.free:
        return f"{printer.text(function.body, _ATOM)} ** {printer.text(domain, _ATOM)}", _POWER
    return printer.bound(function, "Π({names} < {over}) {body}", domain), _BINDER


_RULES: dict[Kind, Callable[..., _Text]] = {
    Kind.VAR: lambda printer, term: (term.payload, _ATOM),
    Kind.BOUND: lambda printer, term: (f"#{term.payload}", _ATOM),
    Kind.CONST: _constant,
    Kind.WITNESS: _witness,
    Kind.ADD: _add,
    Kind.MUL: _multiply,
    Kind.NEG: lambda printer, term, value: (f"-{printer.text(value, _POWER)}", _SIGN),
    Kind.DIV: _infix("/", _MUL),
    Kind.FLOORDIV: _infix("//", _MUL),
    Kind.MOD: _infix("%", _MUL),
    Kind.MATH: lambda printer, term, *args: (
        f"{term.payload}({printer.listed(args)})" if args else "π",
        _ATOM,
    ),
    Kind.CAST: _cast,
    **dict.fromkeys(_RELATIONS, _relation),
    Kind.NOT: _not,
    Kind.AND: _and,
    Kind.OR: _or,
    Kind.WHERE: _where,
    Kind.LIST: lambda printer, term, *items: (f"[{printer.listed(items)}]", _ATOM),
    Kind.SEQ: _binder("[{body} for {names} < {over}]", _ATOM),
    Kind.SLICE: _slice,
    Kind.LEN: _length,
    Kind.AT: _entry,
    Kind.TENSOR: _binder("tensor({over}, {names} ↦ {body})", _ATOM),
    Kind.SHAPE: _shape,
    Kind.READ: _entry,
    Kind.LAMBDA: lambda printer, term, *_: (printer.bound(term, "({names}) ↦ {body}"), _BINDER),
    Kind.APPLY: lambda printer, term, f, *args: (f"{printer.text(f, _ATOM)}({printer.listed(args)})", _ATOM),
    Kind.CALL: _call,
    Kind.SUM: _sum,
    Kind.PRODUCT: _product,
    Kind.MAX: _binder("max({names} < {over}) {body}"),
    Kind.ALL: _binder("∀({names} < {over}) {body}"),
    Kind.EVERY: lambda printer, term, f: (printer.bound(f, f"∀({{names}}: {f.sort.parts[0]}) {{body}}"), _BINDER),
    Kind.RECURSE: lambda printer, term, *args: (f"recurse({printer.listed(args)})", _ATOM),
}
