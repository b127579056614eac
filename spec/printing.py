"""Terms as the formulas that a reader expects."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, count

from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import ZERO, Kind, Term, apply, const, node, variable

_BINDER, _OR, _AND, _NOT, _COMPARE, _ADD, _MUL, _SIGN, _ATOM = range(9)
_Text = tuple[str, int]
"""A formula, and how tightly it holds together."""


def formula(term: Term) -> str:
    return _Printer(term).text(term)


def equations(name: str, term: Term) -> list[str]:
    """Lines that define a result: its shape or length, and then its entries."""
    printer = _Printer(term)
    lines = []
    while term.kind in (Kind.TENSOR, Kind.SEQ):
        lines.append(f"{name}.{'len' if term.kind is Kind.SEQ else 'shape'} = {printer.text(term.args[0])}")
        names, term = printer.open(term.args[1])
        name = f"{name}[{names}]"
    return [*lines, f"{name} = {printer.text(term)}"]


class _Printer:
    def __init__(self, root: Term) -> None:
        self.taken = [free.payload for free in root.free]
        self.witnesses: dict[Term, str] = {}

    def text(self, term: Term, context: int = _BINDER) -> str:
        text, tightness = _RULES[term.kind](self, term, *term.args)
        return f"({text})" if tightness < context else text

    def listed(self, terms: tuple[Term, ...]) -> str:
        return ", ".join(map(self.text, terms))

    def fresh(self, term: Term) -> str:
        letters = "ijtuv" if term.sort is INDEX else "kmpqr" if term.sort is INT else "abcd"
        names = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
        self.taken.append(next(name for name in names if name not in self.taken))
        return str(self.taken[-1])

    def open(self, function: Term) -> tuple[str, Term]:
        named = [variable(self.fresh(bound), bound.sort) for bound in function.variables]
        return ", ".join(name.payload for name in named), apply(function, *named)

    def bound(self, function: Term, template: str, domain: Term | None = None) -> str:
        over = self.text(domain, _ADD) if domain else ""
        names, body = self.open(function)
        text = template.format(names=names, over=over, body=self.text(body))
        for name in filter(None, names.split(", ")):
            self.taken.remove(name)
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


def _add(printer: _Printer, term: Term, first: Term, *rest: Term) -> _Text:
    text = printer.text(first, _ADD)
    for part in rest:
        subtracted = _negated(part)
        text += f" - {printer.text(subtracted, _MUL)}" if subtracted else f" + {printer.text(part, _MUL)}"
    return text, _ADD


def _infix(symbol: str, tightness: int) -> Callable[..., _Text]:
    def rule(printer: _Printer, term: Term, first: Term, *rest: Term) -> _Text:
        left = tightness + (tightness == _COMPARE)
        parts = [printer.text(first, left), *[printer.text(part, tightness + 1) for part in rest]]
        return f" {symbol} ".join(parts), tightness

    return rule


def _not(printer: _Printer, term: Term, claim: Term) -> _Text:
    if claim.kind is Kind.EQ:
        return _infix("!=", _COMPARE)(printer, claim, *claim.args)
    return f"not {printer.text(claim, _ATOM)}", _NOT


def _or(printer: _Printer, term: Term, *parts: Term) -> _Text:
    if len(parts) == 2 and parts[0].kind is Kind.NOT and parts[0].args[0].kind is not Kind.EQ:
        return f"{printer.text(parts[0].args[0], _AND)} ⇒ {printer.text(parts[1], _AND)}", _BINDER
    return _infix("or", _OR)(printer, term, *parts)


def _named(name: Callable[[Term], object]) -> Callable[..., _Text]:
    return lambda printer, term, *args: (f"{name(term)}({printer.listed(args)})", _ATOM)


def _cast(printer: _Printer, term: Term, value: Term) -> _Text:
    if term.payload is None:
        return _RULES[value.kind](printer, value, *value.args)
    return f"{term.payload}({printer.text(value)})", _ATOM


def _slice(printer: _Printer, term: Term, seq: Term, start: Term, stop: Term) -> _Text:
    first = "" if start is ZERO else printer.text(start)
    last = "" if stop is node(Kind.LEN, seq) else printer.text(stop)
    return f"{printer.text(seq, _ATOM)}[{first}:{last}]", _ATOM


def _length(printer: _Printer, term: Term, seq: Term) -> _Text:
    if seq.kind is Kind.SHAPE:
        return f"{printer.text(seq.args[0], _ATOM)}.rank", _ATOM
    return f"{printer.text(seq, _ATOM)}.len", _ATOM


def _shape(printer: _Printer, term: Term, tensor: Term) -> _Text:
    if tensor.kind is Kind.TENSOR:
        return printer.text(tensor.args[0], _ATOM), _ATOM
    return f"{printer.text(tensor, _ATOM)}.shape", _ATOM


def _entry(printer: _Printer, term: Term, whole: Term, point: Term) -> _Text:
    key = printer.listed(point.args) if point.kind is Kind.LIST else printer.text(point)
    return f"{printer.text(whole, _ATOM)}[{key}]", _ATOM


def _call(printer: _Printer, term: Term, *args: Term) -> _Text:
    trace, which = term.payload
    options = [f"{name}={value!r}" for name, value in trace.options.items()]
    text = f"{trace}({', '.join([*map(printer.text, args), *options])})"
    return (f"{text}[{which}]" if trace.is_tuple else text), _ATOM


def _binder(template: str, tightness: int = _BINDER) -> Callable[..., _Text]:
    return lambda printer, term, domain, function: (printer.bound(function, template, domain), tightness)


_RULES: dict[Kind, Callable[..., _Text]] = {
    Kind.VAR: lambda printer, term: (term.payload, _ATOM),
    Kind.BOUND: lambda printer, term: (f"#{term.payload}", _ATOM),
    Kind.CONST: _constant,
    Kind.WITNESS: _witness,
    Kind.ADD: _add,
    Kind.MUL: _infix("*", _MUL),
    Kind.NEG: lambda printer, term, value: (f"-{printer.text(value, _ATOM)}", _SIGN),
    Kind.DIV: _infix("/", _MUL),
    Kind.FLOORDIV: _infix("//", _MUL),
    Kind.MOD: _infix("%", _MUL),
    Kind.MATH: lambda printer, term, *args: (
        f"{term.payload}({printer.listed(args)})" if args else "π",
        _ATOM,
    ),
    Kind.CAST: _cast,
    Kind.EQ: _infix("==", _COMPARE),
    Kind.LT: _infix("<", _COMPARE),
    Kind.LE: _infix("<=", _COMPARE),
    Kind.NOT: _not,
    Kind.AND: _infix("and", _AND),
    Kind.OR: _or,
    Kind.WHERE: _named(lambda term: "where"),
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
    Kind.SUM: _binder("Σ({names} < {over}) {body}"),
    Kind.PRODUCT: _binder("Π({names} < {over}) {body}"),
    Kind.MAX: _binder("max({names} < {over}) {body}"),
    Kind.ALL: _binder("∀({names} < {over}) {body}"),
    Kind.EVERY: lambda printer, term, function: (printer.bound(function, "∀({names}) {body}"), _BINDER),
    Kind.RECURSE: _named(lambda term: "recurse"),
}
