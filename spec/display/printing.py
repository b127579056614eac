"""Terms as the formulas that a reader expects.

Operators bind as Python's do. `⇒` binds more loosely than `or`, and a binder reaches as far right as it can.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, count

from opsem.spec.nesting import recursing
from opsem.spec.sorts import BOOL, INDEX, INT
from opsem.spec.terms import ZERO, Kind, Term, apply, const, node, variable, zero_of

BINDER, OR, AND, NOT, COMPARE, FOLD, ADD, MUL, SIGN, POWER, ATOM = range(11)
type Text = tuple[str, int]
"""A formula, and how tightly it holds together."""
type Rules = Mapping[Kind, Callable[..., Text]]
_MOST_PRINTED = 5_000
"""A shared part is printed wherever it is used, so a small term can have a formula of astronomical length."""


@recursing
def formula(term: Term, taken: Iterable[str] = (), rules: Rules | None = None) -> str:
    """No bound variable gets a name that is `taken`."""
    return Printer(term, taken, rules).text(term)


def equations(name: str, term: Term, taken: Iterable[str] = (), rules: Rules | None = None) -> list[str]:
    """Lines that define a name: its shape or length, and then its elements."""
    printer = Printer(term, taken, rules)
    lines = []
    if term.kind is Kind.LAMBDA:
        names, term = printer.open(term)
        name = f"{name}({names})"
    while term.kind in (Kind.TENSOR, Kind.SEQ):
        lines.append(f"{name}.{'len' if term.kind is Kind.SEQ else 'shape'} = {printer.text(term.args[0])}")
        names, term = printer.open_index(term.args[1]) if term.kind is Kind.TENSOR else printer.open(term.args[1])
        name = f"{name}[{names or '()'}]"
    return [*lines, f"{name} {'⇔' if term.sort is BOOL else '='} {printer.text(term)}"]


class Printer:
    def __init__(self, root: Term, taken: Iterable[str], rules: Rules | None) -> None:
        self.rules = rules or RULES
        self.taken = [*taken, *[free.payload for free in root.free]]
        self.witnesses: dict[Term, str] = {}
        self.printed = count()

    def text(self, term: Term, context: int = BINDER) -> str:
        if term.args and next(self.printed) > _MOST_PRINTED:
            return "…"
        text, tightness = self.rules[term.kind](self, term, *term.args)
        return f"({text})" if tightness < context else text

    def listed(self, terms: tuple[Term, ...]) -> str:
        return ", ".join(map(self.text, terms))

    def fresh(self, term: Term, preferred: str = "") -> str:
        letters = preferred + ("ijtuv" if term.sort is INDEX else "kmpqr" if term.sort is INT else "abcd")
        names = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
        self.taken.append(next(name for name in names if name not in self.taken))
        return str(self.taken[-1])

    def open(self, function: Term) -> tuple[str, Term]:
        named = [variable(self.fresh(bound), bound.sort) for bound in function.variables]
        return ", ".join(name.payload for name in named), apply(function, *named)

    def open_index(self, function: Term) -> tuple[str, Term]:
        """A tensor's. If the index is in parts, `*b` is the one that has several axes."""
        are_runs = [bound.sort is INDEX and len(function.variables) > 1 for bound in function.variables]
        named, shown = [], []
        for bound, is_run in zip(function.variables, are_runs, strict=True):
            named.append(variable(self.fresh(bound, "btu" if is_run else "ij"), bound.sort))
            shown.append("*" * is_run + named[-1].payload)
        return ", ".join(shown), apply(function, *named)

    def close(self, names: str) -> None:
        for name in filter(None, names.split(", ")):
            self.taken.remove(name)

    def bound(self, function: Term, template: str, domain: Term | None = None) -> str:
        over = self.text(domain, ADD) if domain else ""
        names, body = self.open(function)
        text = template.format(names=names or "()", over=over, body=self.text(body))
        self.close(names)
        return text


def _constant(printer: Printer, term: Term) -> Text:
    text = repr(term.payload)
    text = text.removesuffix(".0") if text != "-0.0" else text
    return text, SIGN if text.startswith("-") else ATOM


def _witness(printer: Printer, term: Term) -> Text:
    if term not in printer.witnesses:
        printer.witnesses[term] = printer.fresh(term) + "₀"
    return printer.witnesses[term], ATOM


def _negated(term: Term) -> Term | None:
    """b, if the term is written -b."""
    if term.kind is Kind.NEG:
        return term.args[0]
    lead, *rest = term.args if term.kind is Kind.MUL else (term,)
    if lead.kind is Kind.NEG:
        return node(Kind.MUL, *lead.args, *rest)
    if lead.kind is not Kind.CONST or lead.sort is not INT or lead.payload >= 0:
        return None
    factors = rest if rest and lead.payload == -1 else [const(-lead.payload), *rest]
    return node(Kind.MUL, *factors) if len(factors) > 1 else factors[0]


def _add(printer: Printer, term: Term, *parts: Term) -> Text:
    # Only integers may change their order: floats round.
    first, *rest = sorted(parts, key=lambda part: bool(_negated(part))) if term.sort is INT else parts
    text = printer.text(first, ADD)
    for part in rest:
        subtracted = _negated(part)
        text += f" - {printer.text(subtracted, MUL)}" if subtracted else f" + {printer.text(part, MUL)}"
    return text, ADD


def _multiply(printer: Printer, term: Term, first: Term, *rest: Term) -> Text:
    if first is const(-1):
        first, rest = node(Kind.NEG, rest[0]), rest[1:]
    if not rest:
        return printer.text(first), SIGN
    if all(factor is first for factor in rest):
        return f"{printer.text(first, ATOM)} ** {len(rest) + 1}", POWER
    return _infix("*", MUL)(printer, term, first, *rest)


def _infix(symbol: str, tightness: int) -> Callable[..., Text]:
    def rule(printer: Printer, term: Term, first: Term, *rest: Term) -> Text:
        left = tightness + (tightness == COMPARE)
        parts = [printer.text(first, left), *[printer.text(part, tightness + 1) for part in rest]]
        return f" {symbol} ".join(parts), tightness

    return rule


_ORDERS = {Kind.LT: "<", Kind.LE: "<="}
_RELATIONS = {**_ORDERS, Kind.EQ: "=="}


def _relation(printer: Printer, term: Term, a: Term, b: Term) -> Text:
    if a.kind is Kind.CONST and b.kind is not Kind.CONST:
        return _infix(_RELATIONS[term.kind].replace("<", ">"), COMPARE)(printer, term, b, a)
    return _infix(_RELATIONS[term.kind], COMPARE)(printer, term, a, b)


def _not(printer: Printer, term: Term, claim: Term) -> Text:
    if claim.kind is Kind.EQ:
        return _infix("!=", COMPARE)(printer, claim, *claim.args)
    if claim.kind is Kind.ALL and claim.args[1].body.kind is Kind.NOT:
        over = printer.text(claim.args[0], ADD)
        names, body = printer.open(claim.args[1])
        text = f"∃({names} < {over}) {printer.text(body.args[0])}"
        printer.close(names)
        return text, BINDER
    return f"not {printer.text(claim, ATOM)}", NOT


def _and(printer: Printer, term: Term, *parts: Term) -> Text:
    if len(parts) == 2 and all(part.kind in _ORDERS for part in parts) and parts[0].args[1] is parts[1].args[0]:
        low, middle, high = [printer.text(side, ADD) for side in (*parts[0].args, parts[1].args[1])]
        return f"{low} {_ORDERS[parts[0].kind]} {middle} {_ORDERS[parts[1].kind]} {high}", COMPARE
    return " and ".join(printer.text(part, AND) for part in parts), AND


def _or(printer: Printer, term: Term, *parts: Term) -> Text:
    if len(parts) == 2 and parts[0].kind is Kind.NOT and parts[0].args[0].kind is not Kind.EQ:
        return f"{printer.text(parts[0].args[0], AND)} ⇒ {printer.text(parts[1], AND)}", BINDER
    return " or ".join(printer.text(part, OR) for part in parts), OR


def _where(printer: Printer, term: Term, test: Term, a: Term, b: Term) -> Text:
    if term.sort is INT and test.kind in _ORDERS and test.args in ((a, b), (b, a)):
        return f"{'minimum' if test.args[0] is a else 'maximum'}({printer.listed(test.args)})", ATOM
    return f"where({printer.listed(term.args)})", ATOM


def _cast(printer: Printer, term: Term, value: Term) -> Text:
    if term.payload is None:
        return printer.rules[value.kind](printer, value, *value.args)
    return f"{term.payload}({printer.text(value)})", ATOM


def _position(printer: Printer, seq: Term, k: Term) -> str:
    """`s.len - 1` is written -1, as it is typed. A position that really is negative is never written so."""
    back = _negated(k.args[1]) if k.kind is Kind.ADD and k.args[:-1] == (node(Kind.LEN, seq),) else None
    if back and back.kind is Kind.CONST and back.payload > 0:
        return f"-{back.payload}"
    text = printer.text(k)
    return f"0 - {text[1:]}" if text.startswith("-") and text[1:].isdigit() else text


def _slice(printer: Printer, term: Term, seq: Term, start: Term, stop: Term) -> Text:
    first = "" if start is ZERO else _position(printer, seq, start)
    last = "" if stop is node(Kind.LEN, seq) else _position(printer, seq, stop)
    return f"{printer.text(seq, ATOM)}[{first}:{last}]", ATOM


def _length(printer: Printer, term: Term, seq: Term) -> Text:
    if seq.kind is Kind.SHAPE:
        return f"{printer.text(seq.args[0], ATOM)}.rank", ATOM
    return f"{printer.text(seq, ATOM)}.len", ATOM


def _shape(printer: Printer, term: Term, tensor: Term) -> Text:
    if tensor.kind is Kind.TENSOR:
        return printer.rules[tensor.args[0].kind](printer, tensor.args[0], *tensor.args[0].args)
    return f"{printer.text(tensor, ATOM)}.shape", ATOM


def _element(printer: Printer, term: Term, whole: Term, point: Term) -> Text:
    if term.kind is Kind.AT:
        key = _position(printer, whole, point)
    else:
        key = (printer.listed(point.args) or "()") if point.kind is Kind.LIST else printer.text(point)
    return f"{printer.text(whole, ATOM)}[{key}]", ATOM


def _spreads(args: tuple[Term, ...]) -> int:
    """How many of these are all the results of one call, in order. They are written `*f(x)`."""
    first = args[0]
    if first.kind is not Kind.CALL or not (trace := first.payload[0]).is_tuple:
        return 0
    whole = [(Kind.CALL, first.args, (trace, which)) for which in range(len(trace.results))]
    return len(whole) if [(arg.kind, arg.args, arg.payload) for arg in args[: len(whole)]] == whole else 0


def call(printer: Printer, term: Term, name: str) -> Text:
    """As the signature takes it: in its order, by keyword from the first option on, and without defaults."""
    (trace, which), args = term.payload, term.args
    parameters, written, is_positional = list(trace.definition.parameters), [], True
    while parameters:
        parameter, used = parameters[0], 1
        is_positional = is_positional and not parameter.keyword_only and parameter.name not in trace.options
        if parameter.name in trace.options:
            if not (parameter.has_default and parameter.default == trace.options[parameter.name]):
                written.append(f"{parameter.name}={trace.options[parameter.name]!r}")
        else:
            spread = _spreads(args) if is_positional else 0
            if spread > 1 and not any(p.keyword_only or p.name in trace.options for p in parameters[:spread]):
                used = spread
                written.append(f"*{printer.text(args[0]).removesuffix('[0]')}")
            else:
                written.append(f"{parameter.name}=" * (not is_positional) + printer.text(args[0]))
            args = args[used:]
        del parameters[:used]
    text = f"{name}({', '.join(written)})"
    return (f"{text}[{which}]" if trace.is_tuple else text), ATOM


def _binder(template: str, tightness: int = BINDER) -> Callable[..., Text]:
    return lambda printer, term, domain, function: (printer.bound(function, template, domain), tightness)


def guarded(term: Term) -> tuple[list[Term], Term]:
    """The conditions without which a term is 0, and its value under them."""
    guards = []
    while term.kind is Kind.WHERE and term.args[2] is zero_of(term.sort):
        guard, term = term.args[:2]
        guards.append(guard)
    return guards, term


def _sum(printer: Printer, term: Term, domain: Term, function: Term) -> Text:
    over = printer.text(domain, ADD)
    names, body = printer.open(function)
    guards, body = guarded(body)
    only = f" if {' and '.join(printer.text(guard, AND) for guard in guards)}" if guards else ""
    text = f"Σ({names} < {over}{only}) {printer.text(body)}"
    printer.close(names)
    return text, BINDER


def _product(printer: Printer, term: Term, domain: Term, function: Term) -> Text:
    if domain.sort is INT and domain.kind is not Kind.CONST and function.variables[0] not in function.body.free:
        return f"{printer.text(function.body, ATOM)} ** {printer.text(domain, ATOM)}", POWER
    return printer.bound(function, "Π({names} < {over}) {body}", domain), BINDER


RULES: dict[Kind, Callable[..., Text]] = {
    Kind.VAR: lambda printer, term: (term.payload, ATOM),
    Kind.BOUND: lambda printer, term: (f"#{term.payload}", ATOM),
    Kind.CONST: _constant,
    Kind.WITNESS: _witness,
    Kind.ADD: _add,
    Kind.MUL: _multiply,
    Kind.NEG: lambda printer, term, value: (f"-{printer.text(value, POWER)}", SIGN),
    Kind.DIV: _infix("/", MUL),
    Kind.FLOORDIV: _infix("//", MUL),
    Kind.MOD: _infix("%", MUL),
    Kind.MATH: lambda printer, term, *args: (
        f"{term.payload}({printer.listed(args)})" if args else "π",
        ATOM,
    ),
    Kind.CAST: _cast,
    **dict.fromkeys(_RELATIONS, _relation),
    Kind.NOT: _not,
    Kind.AND: _and,
    Kind.OR: _or,
    Kind.WHERE: _where,
    Kind.LIST: lambda printer, term, *items: (f"[{printer.listed(items)}]", ATOM),
    Kind.SEQ: _binder("[{body} for {names} < {over}]", ATOM),
    Kind.SLICE: _slice,
    Kind.LEN: _length,
    Kind.AT: _element,
    Kind.TENSOR: _binder("tensor({over}, {names} ↦ {body})", ATOM),
    Kind.SHAPE: _shape,
    Kind.READ: _element,
    Kind.LAMBDA: lambda printer, term, *_: (printer.bound(term, "({names}) ↦ {body}"), BINDER),
    Kind.APPLY: lambda printer, term, f, *args: (f"{printer.text(f, ATOM)}({printer.listed(args)})", ATOM),
    Kind.CALL: lambda printer, term, *_: call(printer, term, str(term.payload[0])),
    Kind.SUM: _sum,
    Kind.PRODUCT: _product,
    Kind.MAX: _binder("max({names} < {over}) {body}"),
    Kind.ALL: _binder("∀({names} < {over}) {body}"),
    Kind.EVERY: lambda printer, term, f: (printer.bound(f, f"∀({{names}}: {f.sort.parts[0]}) {{body}}"), BINDER),
    Kind.RECURSE: lambda printer, term, *args: (f"recurse({printer.listed(args)})", ATOM),
}
