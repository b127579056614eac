"""What the signs of a formula mean."""

import re
from collections.abc import Iterable

from opsem.manual.blocks import Block, Heading, Link, Table
from opsem.spec.display.typesetting import Formula

LINK = Link("notation", "#notation")

_SIGNS = (
    # As text, laid out, what it means, and the text that makes a page repeat it, if a porter could guess wrongly.
    ("x[i], i < s", "x[i], i < s", "The element at index i, and an index of the shape s. Both count from 0.", ""),
    ("x[()]", "x[()]", "The one element of a tensor of rank 0.", ""),
    ("x[*b, i]", "x[*b, i]", "∗b stands for all the elements of the sequence b: any number of axes.", r"(\[|, )\*\w"),
    ("s[-1], s[:-2]", "s[-1], s[:-2]", "Positions of a sequence, counted from its end, as in Python.", ""),
    ("[f for k < n]", "[f for k < n]", "A sequence of length n. A vector stands for the sequence of its elements.", ""),
    (
        "s + t, s < t",
        "s + t, s < t",
        "Arithmetic on shapes and indices is elementwise. A comparison must hold of every element, also of a tensor.",
        "",
    ),
    (
        "Σ(k < n if p) f",
        r"\fold{∑}{k < n}{p} f",
        "The sum of f over the k from 0 to n − 1 at which p holds, or over the indices of a shape n. "
        "Products, maxima, ∀ and ∃ range in the same way. In text, each reaches as far to the right as it can.",
        "",
    ),
    ("a // b", r"\floor{\frac{a}{b}}", "The quotient rounds down, also when it is negative. C's does not.", " // "),
    ("a % b", "a % b", "The remainder has the sign of b: for a positive b it is never negative. C's can be.", " % "),
    ("where(p, a, b)", r"\cases{a}{if p}{b}{otherwise}", "Only the branch that is chosen has to be defined.", ""),
    ("p ⇒ q, p ⇔ q", "p ⇒ q, p ⇔ q", "p implies q; p holds exactly when q does.", ""),
    ("(a, b) ↦ f", "(a, b) ↦ f", "A function of a and b.", ""),
    ("f(x)[1], g(*f(x))", "f(x)[1], g(*f(x))", "One of several results; all of them, passed on in order.", ""),
    (
        "int8(a), float32(a)",
        "int8(a), float32(a)",
        "A cast to that dtype. Integers wrap, reals are cut toward zero, and a float8 saturates.",
        r"\b(u?int\d+|float8\w+)\(",
    ),
    (
        "bit_and, bit_or, xor",
        "bit_and, bit_or, xor",
        "Bit by bit, in two's complement.",
        r"\b(bit_and|bit_or|xor)\(",
    ),
    ("rounded(a)", "rounded(a)", "a, rounded to the dtype at this very point.", r"\brounded\("),
    ("finite_or_zero(a)", "finite_or_zero(a)", "a, or 0 if it is infinite or NaN.", r"\bfinite_or_zero\("),
    (
        "recurse(n, a, f)",
        "recurse(n, a, f)",
        "The state after n steps. It starts as a, and step k, from 0, makes it f(k, state).",
        r"\brecurse\(",
    ),
    ("∂x", "∂x", "The gradient to x, given dy for the result. It has the shape of x.", ""),
    ("|x|", r"\abs{x}", "In a cost, the number of elements of x. In a formula, the absolute value.", ""),
)


def section() -> list[Block]:
    rows = [(Formula.of(text, laid_out), meaning) for text, laid_out, meaning, _ in _SIGNS]
    return [
        Heading("Notation", 2, LINK.target),
        "Operators bind as they do in Python. A line that starts with “where” names a part of the formula above it.",
        Table(["Formula", "Meaning"], rows),
    ]


def reminders(formulas: Iterable[str]) -> list[tuple[Formula, str]]:
    """The rows that these formulas need beside them."""
    whole = "\n".join(formulas)
    return [
        (Formula.of(text, laid), meaning) for text, laid, meaning, sign in _SIGNS if sign and re.search(sign, whole)
    ]
