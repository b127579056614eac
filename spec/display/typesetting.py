"""Terms as the manual shows them: as text, and laid out in two dimensions.

For the second, the printer writes `\\frac{a}{b}` and its kin, which are then read into a tree. A notebook's LaTeX and
the site's MathML are both spelt from that tree.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opsem.spec.definitions import Definition
from opsem.spec.display import printing
from opsem.spec.display.inlining import is_theory
from opsem.spec.display.printing import ADD, AND, ATOM, BINDER, FOLD, MUL, POWER, RULES, Printer, Rules, Text
from opsem.spec.display.sequences import parts_of
from opsem.spec.operators import catalogue
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import ZERO, Kind, Term, const, node, subterms


@dataclass(frozen=True)
class Layout:
    """A fraction, a pair of brackets or the like, and the rows that it is made of."""

    form: str
    rows: Sequence[Row]

    @property
    def is_tall(self) -> bool:
        inside = any(item.is_tall for row in self.rows for item in row if isinstance(item, Layout))
        return inside or self.form in ("frac", "fold", "cases")


type Row = Sequence[str | Layout]
"""A string is a word, a number or a sign."""


class Formula(str):
    """A formula as text, which also has its layout, and the definitions that it calls."""

    laid_out: str
    calls: Mapping[str, Definition]

    @staticmethod
    def of(text: str, laid_out: str, calls: Mapping[str, Definition] | None = None) -> Formula:
        made = Formula(text)
        made.laid_out = laid_out
        made.calls = {name: called for name, called in (calls or {}).items() if rf"\call{{{name}}}" in laid_out}
        return made

    def followed_by(self, sign: str, other: Formula) -> Formula:
        return Formula.of(self + sign + other, self.laid_out + sign + other.laid_out, {**self.calls, **other.calls})

    def __deepcopy__(self, memo: object) -> Formula:
        return self

    @property
    def row(self) -> Row:
        return _row(iter(_TOKEN.findall(self.laid_out)))

    @property
    def latex(self) -> str:
        return _latex(self.row)


def shown_name(definition: Definition) -> str:
    """One of the theory has its module in front if an operator has the name, as in `shapes.pad`."""
    is_shadowed = is_theory(definition) and definition.name in catalogue()
    return f"{definition.function.__module__.rpartition('.')[2]}.{definition.name}" if is_shadowed else definition.name


def _calls(term: Term) -> dict[str, Definition]:
    called = [part.payload[0].definition for part in subterms([term]) if part.kind is Kind.CALL]
    return {shown_name(each): each for each in called}


def as_text(term: Term, taken: Iterable[str] = ()) -> str:
    return printing.formula(term, taken, _TEXT)


def formula(term: Term, taken: Iterable[str] = ()) -> Formula:
    return Formula.of(as_text(term, taken), printing.formula(term, taken, _LAID_OUT), _calls(term))


def equations(name: str, term: Term, taken: Iterable[str] = ()) -> list[Formula]:
    lines = zip(*[printing.equations(name, term, taken, rules) for rules in (_TEXT, _LAID_OUT)], strict=True)
    calls = _calls(term)
    return [Formula.of(text, laid_out, calls) for text, laid_out in lines]


def _spread(printer: Printer, seq: Term) -> str:
    parts = parts_of(seq)
    return ", ".join(f"*{printer.text(part, ATOM)}" if part.sort is INDEX else printer.text(part) for part in parts)


def _call(template: str) -> Callable[..., Text]:
    def rule(printer: Printer, term: Term, *_: Term) -> Text:
        if parts_of(term) != [term]:
            return f"[{_spread(printer, term)}]", ATOM
        return printing.call(printer, term, template.format(shown_name(term.payload[0].definition)))

    return rule


def _read(printer: Printer, term: Term, tensor: Term, index: Term) -> Text:
    if len(parts_of(index)) > 1:
        return f"{printer.text(tensor, ATOM)}[{_spread(printer, index)}]", ATOM
    return RULES[Kind.READ](printer, term, tensor, index)


def _sequence(printer: Printer, term: Term, count: Term, function: Term) -> Text:
    """A vector stands for the sequence of its elements."""
    body = function.body
    is_read = body.kind is Kind.READ and body.args[1] is node(Kind.LIST, *function.variables)
    if is_read and count is node(Kind.AT, node(Kind.SHAPE, body.args[0]), ZERO):
        return printer.text(body.args[0], ATOM), ATOM
    return RULES[Kind.SEQ](printer, term, count, function)


_TEXT: Rules = {**RULES, Kind.CALL: _call("{}"), Kind.READ: _read, Kind.SEQ: _sequence}


def _laid_out(form: str, *rows: str) -> str:
    return f"\\{form}" + "{" + "}{".join(rows) + "}"


def _fraction(printer: Printer, term: Term, a: Term, b: Term) -> Text:
    text = _laid_out("frac", printer.text(a), printer.text(b))
    return (_laid_out("floor", text), ATOM) if term.kind is Kind.FLOORDIV else (text, POWER)


def _multiply(printer: Printer, term: Term, first: Term, *rest: Term) -> Text:
    if rest and first is not const(-1) and all(factor is first for factor in rest):
        return _laid_out("power", printer.text(first, ATOM), str(len(rest) + 1)), POWER
    return RULES[Kind.MUL](printer, term, first, *rest)


def _remainder(printer: Printer, term: Term, a: Term, b: Term) -> Text:
    # No reader knows how tightly `mod` binds.
    return f"{printer.text(a, POWER)} % {printer.text(b, POWER)}", ADD


def _function(printer: Printer, term: Term, *args: Term) -> Text:
    if term.payload in ("sqrt", "abs"):
        return _laid_out(term.payload, printer.text(args[0])), ATOM
    return RULES[Kind.MATH](printer, term, *args)


def _cases(printer: Printer, term: Term, *args: Term) -> Text:
    if term.sort is INT and not (plain := RULES[Kind.WHERE](printer, term, *args))[0].startswith("where"):
        return plain
    rows = []
    while term.kind is Kind.WHERE:
        test, value, term = term.args
        rows += [printer.text(value), f"if {printer.text(test)}"]
    return _laid_out("cases", *rows, printer.text(term), "otherwise"), BINDER


def _fold(sign: str) -> Callable[..., Text]:
    def rule(printer: Printer, term: Term, domain: Term, function: Term) -> Text:
        over = printer.text(domain, ADD)
        names, body = printer.open(function)
        guards, body = printing.guarded(body) if term.kind is Kind.SUM else ([], body)
        head = _laid_out("fold", sign, f"{names} < {over}", *[printer.text(guard, AND) for guard in guards])
        text = f"{head} {printer.text(body, BINDER if body.kind in _FOLDS else MUL)}"
        printer.close(names)
        return text, FOLD

    return rule


def _product(printer: Printer, term: Term, domain: Term, function: Term) -> Text:
    if RULES[Kind.PRODUCT](printer, term, domain, function)[1] == POWER:
        return _laid_out("power", printer.text(function.body, ATOM), printer.text(domain)), POWER
    return _fold("∏")(printer, term, domain, function)


def _constant(printer: Printer, term: Term) -> Text:
    text, tightness = RULES[Kind.CONST](printer, term)
    digits, _, exponent = text.partition("e")
    if not exponent:  # `True` and `False` end with their e
        return text, tightness
    power = _laid_out("power", "10", str(int(exponent)))
    return (power, POWER) if digits == "1" else (f"{digits} × {power}", MUL)


_FOLDS = (Kind.SUM, Kind.PRODUCT, Kind.MAX)
_LAID_OUT: Rules = {
    **_TEXT,
    Kind.CONST: _constant,
    Kind.CALL: _call("\\call{{{}}}"),
    Kind.DIV: _fraction,
    Kind.FLOORDIV: _fraction,
    Kind.MUL: _multiply,
    Kind.MOD: _remainder,
    Kind.MATH: _function,
    Kind.WHERE: _cases,
    Kind.SUM: _fold("∑"),
    Kind.PRODUCT: _product,
    Kind.MAX: _fold("max"),
}

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\\[a-z]+\{|\}\{|\d[\d.]*|\w+|[=!<>]=|\S""", re.DOTALL)
_SIGNS = {"*": "·", "-": "−", "==": "=", "!=": "≠", "<=": "≤", ">=": "≥", "%": "mod", "inf": "∞"}
_SIGNS |= {"and": "∧", "or": "∨", "not": "¬"}
CONNECTIVES = ("for", "if", "is", "where")
"""The words that stand between formulas."""
GAP = "␣"
"""It follows the range of a quantifier."""


def _row(tokens: Iterator[str]) -> list[str | Layout]:
    return _rows(tokens)[0]


def _rows(tokens: Iterator[str]) -> list[list[str | Layout]]:
    """Up to the bracket that closes them."""
    rows: list[list[str | Layout]] = [[]]
    for token in tokens:
        if token in (")", "]", "}"):
            break
        if token == "}{":
            rows.append([])
        elif token in ("(", "[") or token[0] + token[-1] == "\\{":
            rows[-1].append(Layout(token.strip("\\{"), _rows(tokens)))
            if rows[-1][-2:-1] in (["∀"], ["∃"]):
                rows[-1].append(GAP)
        else:
            is_spread = token == "*" and rows[-1][-1:] in ([], [","])
            rows[-1].append("∗" if is_spread else _SIGNS.get(token, token))
    return rows


_LATEX_SIGNS = {
    **{"·": r"\cdot ", "−": "-", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "⇒": r"\Rightarrow ", "↦": r"\mapsto "},
    **{"∀": r"\forall ", "∃": r"\exists ", "∂": r"\partial ", "π": r"\pi ", "∞": r"\infty ", "#": r"\#", "∗": "{*}"},
    **{"∧": r"\land ", "∨": r"\lor ", "¬": r"\lnot ", "⇔": r"\Leftrightarrow ", "mod": r"\bmod ", "×": r"\times "},
    **{"∑": r"\sum", "∏": r"\prod", "max": r"\max", GAP: r"\;"},
    **{word: rf"\;\text{{{word}}}\;" for word in CONNECTIVES},
}
_LATEX_FORMS = {
    "(": "({})",
    "[": "[{}]",
    "call": "{}",
    "frac": r"\frac{{{}}}{{{}}}",
    "power": "{{{}}}^{{{}}}",
    "sqrt": r"\sqrt{{{}}}",
    "abs": r"\left|{}\right|",
    "floor": r"\left\lfloor {}\right\rfloor ",
}


def _latex(row: Row) -> str:
    return "".join(_latex_word(item) if isinstance(item, str) else _latex_layout(item) for item in row)


def _latex_word(word: str) -> str:
    if word in _LATEX_SIGNS:
        return _LATEX_SIGNS[word]
    if word[0].isdigit() or (len(word) == 1 and word != "_"):
        return word
    return r"\mathrm{" + re.sub(r"[^\w+*/.,:<>='-]", r"\\,", word).replace("_", r"\_") + "}"


def _latex_layout(layout: Layout) -> str:
    rows = [_latex(row) for row in layout.rows]
    if layout.form == "fold":
        sign, *limits = rows
        below = r"\substack{" + r" \\{} ".join(limits) + "}" if limits[1:] else limits[0]
        return rf"{sign}\limits_{{{below}}} "
    if layout.form == "cases":
        # Without the braces, LaTeX would take a value's square bracket for the start of an option.
        lines = [f"{{{value}}} & {test}" for value, test in zip(rows[::2], rows[1::2], strict=True)]
        return r"\begin{cases} " + r" \\ ".join(lines) + r" \end{cases}"
    text = _LATEX_FORMS[layout.form].format(*rows)
    return rf"\left{text[:-1]}\right{text[-1]}" if layout.form in "([" and layout.is_tall else text
