"""Terms as LaTeX.

The printer writes them, with other rules for the kinds that mathematics lays out in two dimensions. Then each of its
words and signs is spelt in LaTeX.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from opsem.spec.display import printing
from opsem.spec.display.printing import ADD, AND, ATOM, BINDER, MUL, POWER, RULES, Printer, Rules, Text
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, const


class Formula(str):
    """A formula as text, which also has its LaTeX."""

    latex: str

    @staticmethod
    def of(text: str, laid_out: str) -> Formula:
        made = Formula(text)
        made.latex = _spelt(laid_out)
        return made


def formula(term: Term, taken: Iterable[str] = (), lead: str = "") -> Formula:
    return Formula.of(lead + printing.formula(term, taken), lead + printing.formula(term, taken, _RULES))


def equations(name: str, term: Term, taken: Iterable[str] = ()) -> list[Formula]:
    return list(map(Formula.of, printing.equations(name, term, taken), printing.equations(name, term, taken, _RULES)))


def _fraction(printer: Printer, term: Term, a: Term, b: Term) -> Text:
    text = rf"\frac{{{printer.text(a)}}}{{{printer.text(b)}}}"
    return (rf"\left\lfloor {text} \right\rfloor ", ATOM) if term.kind is Kind.FLOORDIV else (text, POWER)


def _multiply(printer: Printer, term: Term, first: Term, *rest: Term) -> Text:
    if rest and first is not const(-1) and all(factor is first for factor in rest):
        return f"{{{printer.text(first, ATOM)}}}^{{{len(rest) + 1}}}", POWER
    return RULES[Kind.MUL](printer, term, first, *rest)


def _remainder(printer: Printer, term: Term, a: Term, b: Term) -> Text:
    # No reader knows how tightly `mod` binds.
    return rf"{printer.text(a, POWER)} \bmod {printer.text(b, POWER)}", ADD


_ENCLOSING = {"sqrt": r"\sqrt{{{}}}", "abs": r"\left| {} \right|"}


def _function(printer: Printer, term: Term, *args: Term) -> Text:
    if term.payload in _ENCLOSING:
        return _ENCLOSING[term.payload].format(printer.text(args[0])), ATOM
    return RULES[Kind.MATH](printer, term, *args)


def _cases(printer: Printer, term: Term, *args: Term) -> Text:
    if term.sort is INT and not (plain := RULES[Kind.WHERE](printer, term, *args))[0].startswith("where"):
        return plain
    rows = []
    while term.kind is Kind.WHERE:
        test, value, term = term.args
        rows.append(rf"{printer.text(value)} \cell \text{{if }} {printer.text(test)} \\ ")
    return rf"\begin{{cases}} {''.join(rows)} {printer.text(term)} \cell \text{{otherwise}} \end{{cases}}", BINDER


def _fold(sign: str) -> Callable[..., Text]:
    def rule(printer: Printer, term: Term, domain: Term, function: Term) -> Text:
        over = printer.text(domain, ADD)
        names, body = printer.open(function)
        guards, body = printing.guarded(body) if term.kind is Kind.SUM else ([], body)
        below = r" \\ ".join([f"{names} < {over}", *[printer.text(guard, AND) for guard in guards]])
        below = rf"\substack{{{below}}}" if guards else below
        text = rf"{sign}\below{{{below}}} {printer.text(body, BINDER if body.kind in _FOLDS else MUL)}"
        printer.close(names)
        return text, ADD

    return rule


def _product(printer: Printer, term: Term, domain: Term, function: Term) -> Text:
    if RULES[Kind.PRODUCT](printer, term, domain, function)[1] == POWER:
        return f"{{{printer.text(function.body, ATOM)}}}^{{{printer.text(domain)}}}", POWER
    return _fold(r"\prod")(printer, term, domain, function)


_FOLDS = (Kind.SUM, Kind.PRODUCT, Kind.MAX)
_RULES: Rules = {
    **RULES,
    Kind.DIV: _fraction,
    Kind.FLOORDIV: _fraction,
    Kind.MUL: _multiply,
    Kind.MOD: _remainder,
    Kind.MATH: _function,
    Kind.WHERE: _cases,
    Kind.SUM: _fold(r"\sum"),
    Kind.PRODUCT: _product,
    Kind.MAX: _fold(r"\max"),
}

_SPELLINGS = {
    **{"*": r"\cdot ", "==": "=", "!=": r"\ne ", "<=": r"\le ", ">=": r"\ge ", "⇒": r"\Rightarrow ", "↦": r"\mapsto "},
    **{"∀": r"\forall ", "∃": r"\exists ", "∂": r"\partial ", "π": r"\pi ", "inf": r"\infty ", "#": r"\#"},
    **{
        "and": r"\land ",
        "or": r"\lor ",
        "not": r"\lnot ",
        "for": r"\;\mathrm{for}\;",
        "\\cell": "&",
        "\\below": r"\limits_",
    },
}
_TOKEN = re.compile(
    r"""(?P<quoted>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\\(?:begin|end|text)\{[^}]*\}|\\[a-z]+|\\\\"""
    r"|(?P<number>\d[\d.]*e[-+]\d+)|(?P<word>[^\W\d]\w*)|[=!<>]=|.",
    re.DOTALL,
)
_BRACKET_AFTER_BREAK = re.compile(r"(\\begin\{cases\}|\\\\)\s*\[")
"""LaTeX would take it for the start of an option."""
_TALL = re.compile(r"\\frac|\\sum|\\prod|\\max\\|\\begin")


def _upright(text: str) -> str:
    return r"\mathrm{" + re.sub(r"[^\w+*/.,:<>='-]", r"\\,", text).replace("_", r"\_") + "}"


def _spelt(text: str) -> str:
    """Brackets grow only round what is tall."""
    levels = [""]
    for found in _TOKEN.finditer(text):
        token = found[0]
        if token in "([":
            levels.append(token)
        elif token in ")]" and len(levels) > 1:
            inner = levels.pop()
            gap = r"\;" * levels[-1].endswith((r"\forall ", r"\exists "))
            levels[-1] += (rf"\left{inner}\right{token}" if _TALL.search(inner) else inner + token) + gap
        elif token in _SPELLINGS:
            levels[-1] += _SPELLINGS[token]
        elif found["number"]:
            digits, _, exponent = token.partition("e")
            levels[-1] += rf"{digits} \times 10^{{{int(exponent)}}}".removeprefix(r"1 \times ")
        elif found["quoted"] or (found["word"] and (len(token) > 1 or token == "_")):
            levels[-1] += _upright(token)
        else:
            levels[-1] += token
    return _BRACKET_AFTER_BREAK.sub(r"\1{}[", "".join(levels))
