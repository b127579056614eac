"""A formula as HTML that fits any width.

Browsers break no line inside MathML. So each piece that fits a phone is MathML, and what is wider is cut at its loosest
signs, or laid out as boxes that wrap: see site.css.
"""

import html
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise

from opsem.spec.display.typesetting import CONNECTIVES, GAP, Layout, Row

_WIDEST = 28
"""In characters of half an em. A phone of 390 px has room for 38, less what boxes inside boxes take."""
_BREAKS = ("where", ";", "⇔ ⇒ ↦ if for", GAP, "∨", "∧", ",", "= ≠ < ≤ > ≥", "+ −", "· × mod", "fold")
"""Where a line may end, the loosest first."""
_LOOSENESS = {sign: rank for rank, signs in enumerate(_BREAKS) for sign in signs.split()}
_LEADING = (*CONNECTIVES, "+", "−", "·")
"""These start the next line. Any other sign ends its own."""
_FENCES = {"(": "()", "[": "[]", "abs": "||", "floor": "⌊⌋"}
_OPENING, _CLOSING = ("(", "["), (")", "]")
_UNSPACED = frozenset("()[].:∗∀∃∂¬")


class _Tall(str):
    """A bracket that was taken off something tall."""


class _Continuing(str):
    """A sign that starts a piece, and has its first operand in the piece before."""


def text(words: str) -> str:
    """Escaped, and on one line, since a blank line would end a block of HTML and let Markdown in."""
    return "&#10;".join(html.escape(words).splitlines())


def _width(row: Row) -> float:
    return sum(map(_width_of, row))


def _width_of(item: str | Layout) -> float:
    if isinstance(item, str):
        return len(item) + 1.5 * (item in _LOOSENESS and item != ",")
    widths = list(map(_width, item.rows))
    if item.form == "cases":
        return max(widths[::2]) + max(widths[1::2]) + 5
    if item.form == "fold":
        return max(3, 0.7 * max(widths))
    return max(widths) + 1 if item.form == "frac" else sum(widths) + 2 * (item.form != "call")


def _is_operand(item: str | Layout) -> bool:
    if isinstance(item, Layout):
        return item.form != "fold"
    return item in _CLOSING or not (item in _LOOSENESS or item in _UNSPACED)


def _word(word: str, is_after_operand: bool) -> str:
    if word == GAP:
        return '<mspace width="0.3em"></mspace>'
    if word[0].isalpha() and word[1:].isdigit():
        return f"<msub><mi>{word[0]}</mi><mn>{word[1:]}</mn></msub>"
    if isinstance(word, _Tall):
        return f'<mo class="tall" stretchy="false" lspace="0" rspace="0">{word}</mo>'
    if word in _UNSPACED or (word == "−" and not is_after_operand):
        return f'<mo stretchy="false" lspace="0" rspace="0">{word}</mo>'
    if word in (",", ";"):
        return f'<mo lspace="0" rspace="0.2em">{word}</mo>'
    if word in _LOOSENESS or word in CONNECTIVES:
        space = "0.15em" if word == "·" else "0.25em"
        return f'<mo lspace="{space}" rspace="{space}">{text(word)}</mo>'
    return f"<mn>{word}</mn>" if word[0].isdigit() else f"<mi>{text(word)}</mi>"


class Typesetter:
    def __init__(self, links: Mapping[str, str]) -> None:
        """The address of each name that is called."""
        self.links = links

    def _name(self, call: Layout) -> str:
        name = "".join(map(str, call.rows[0]))
        return f'<a href="{text(self.links[name])}">{text(name)}</a>' if name in self.links else text(name)

    def _mathml(self, row: Row) -> str:
        parts = [
            _word(item, _is_operand(before)) if isinstance(item, str) else self._layout(item)
            for before, item in pairwise([")" if row and isinstance(row[0], _Continuing) else "(", *row])
        ]
        return f"<mrow>{''.join(parts)}</mrow>"

    def _layout(self, layout: Layout) -> str:
        if layout.form == "call":
            return f"<mtext>{self._name(layout)}</mtext>"
        rows = list(map(self._mathml, layout.rows))
        if layout.form in _FENCES:
            grows = f'stretchy="{str(layout.is_tall).lower()}" lspace="0" rspace="0"'
            left, right = (f"<mo {grows}>{sign}</mo>" for sign in _FENCES[layout.form])
            return f"<mrow>{left}{rows[0]}{right}</mrow>"
        if layout.form == "fold":
            limits = "".join(f"<mtr><mtd>{row}</mtd></mtr>" for row in rows[1:])
            return f"<munder><mo>{layout.rows[0][0]}</mo><mtable>{limits}</mtable></munder>"
        if layout.form == "cases":
            lines = [f"<mtr><mtd>{a}</mtd><mtd>{b}</mtd></mtr>" for a, b in zip(rows[::2], rows[1::2], strict=True)]
            return f'<mrow><mo>{{</mo><mtable class="cases" columnalign="left">{"".join(lines)}</mtable></mrow>'
        tag = {"frac": "mfrac", "sqrt": "msqrt", "power": "msup"}[layout.form]
        return f"<{tag}>{''.join(rows)}</{tag}>"

    def wrapped(self, row: Row) -> str:
        if _width(row) <= _WIDEST:
            return f'<math displaystyle="true">{self._mathml(row)}</math>'
        row = _unbracketed(row)
        if len(row) == 1:
            return self._boxes(row[0])
        return f'<span class="part">{"".join(map(self.wrapped, _pieces(row)))}</span>'

    def _boxes(self, item: str | Layout) -> str:
        if isinstance(item, str) or item.form == "call":
            return f'<span class="word">{text(item) if isinstance(item, str) else self._name(item)}</span>'
        rows = [f"<span>{self.wrapped(row)}</span>" for row in item.rows]
        if item.form == "cases":
            rows = [f"<span>{value}{test}</span>" for value, test in zip(rows[::2], rows[1::2], strict=True)]
        return f'<span class="{item.form}">{"".join(rows)}</span>'


def _unbracketed(row: Row) -> Row:
    """With the widest brackets as signs of their own, until there is a sign to cut at."""
    k = max(range(len(row)), key=lambda k: _width_of(row[k]))
    widest = row[k]
    if _cuts(row) or isinstance(widest, str) or widest.form not in ("(", "["):
        return row
    left, right = map(_Tall if widest.is_tall else str, _FENCES[widest.form])
    return _unbracketed([*row[:k], left, *widest.rows[0], right, *row[k + 1 :]])


def _cuts(row: Row) -> list[int]:
    """The positions beside its loosest signs, among those in the fewest brackets."""
    signs = [item if isinstance(item, str) else item.form for item in row]
    depths = accumulate((item in _OPENING) - (item in _CLOSING) for item in row)
    ranks = {
        k + (sign not in _LEADING): (depth, _LOOSENESS[sign])
        for k, (sign, depth) in enumerate(zip(signs[:-1], depths, strict=False))
        if sign in _LOOSENESS and (sign == "fold" or (k > 0 and _is_operand(row[k - 1])))
    }
    return [k for k, rank in ranks.items() if rank == min(ranks.values())]


def _pieces(row: Row) -> Sequence[Row]:
    if cuts := _cuts(row):
        marked = [_Continuing(item) if k in cuts and item in _LEADING else item for k, item in enumerate(row)]
        return [marked[start:stop] for start, stop in pairwise([0, *cuts, len(row)])]
    groups = [list(group) for _, group in groupby(row, lambda item: _width_of(item) > _WIDEST)]
    return groups if len(groups) > 1 else [row[: len(row) // 2], row[len(row) // 2 :]]
