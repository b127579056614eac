"""Shapes and sizes as users type them."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

from opsem.spec import SpecError
from opsem.spec.simplify import MOST_AXES, minus, op
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, const, variable

_ARITHMETIC = {ast.Add: Kind.ADD, ast.Mult: Kind.MUL}
_SHORT = r"\d+|none|[a-z_]|\.\.\."
"""The sizes that an x may stand between."""


def items(text: str) -> list[str]:
    """The parts between commas that no bracket holds, after one pair of outer brackets is taken off."""
    text = text.strip()
    depths = [*accumulate((letter in "([") - (letter in ")]") for letter in text)]
    inside = int(text[:1] + text[-1:] in ("()", "[]") and all(depths[:-1]))
    cuts = [k for k, letter in enumerate(text) if letter in ",;" and depths[k] == inside]
    parts = [text[start + 1 : end].strip() for start, end in pairwise([inside - 1, *cuts, len(text) - inside])]
    return parts if parts[-1] else parts[:-1]


def typed_sizes(text: str) -> list[str]:
    """The sizes in 2,3 or 2x3 or (2, 3) or [2 3] or torch.Size([2, 3])."""
    parts = items(re.sub(r"^\s*torch\.Size\((.*)\)\s*$", r"\1", text))
    if len(parts) != 1 or "," in text:
        return parts
    if re.fullmatch(rf"({_SHORT})(\s*x\s*({_SHORT}))+", parts[0], re.IGNORECASE):
        return re.findall(rf"\s*({_SHORT})\s*(?:x|$)", parts[0], re.IGNORECASE)
    if re.search(r"\wx\d", parts[0]):
        raise SpecError(f"{text!r} could be one size or several: write commas, as in batch,3 or (idx1,)")
    return re.split(r"\s*×\s*|(?<=\w)\s+(?=\w)", parts[0])


class Symbols:
    """Reads sizes, with one variable for each name."""

    def __init__(self) -> None:
        self.variables: dict[str, Term] = {}

    def shape(self, given: Any) -> list[Term]:
        given = getattr(given, "shape", given)
        if isinstance(given, str):
            given = typed_sizes(given)
        if not isinstance(given, Iterable) or isinstance(given, set | dict | bytes):
            raise SpecError(f"expected a shape, such as (2, 'n'), not {given!r}")
        if len(sizes := list(given)) > MOST_AXES:
            raise SpecError(f"a shape has at most {MOST_AXES} axes, not {len(sizes):,}")
        return [self.size(size) for size in sizes]

    def size(self, given: Any) -> Term:
        if isinstance(given, Integral) and not isinstance(given, bool):
            return const(int(given))
        if isinstance(given, str):
            # A name may be one of Python's keywords, such as `in`, so Python's parser is shown other names.
            words = re.findall(r"\w+", given)
            numbers = iter(range(len(words)))
            with suppress(SyntaxError, ValueError, RecursionError):
                renamed = re.sub(r"\w+", lambda _: f"w{next(numbers)}", given).strip()
                return self._term(ast.parse(renamed, mode="eval").body, words)
        raise SpecError(f"expected an integer, a name, or a sum or product of them such as 2*n+1, not {given!r:.60}")

    def _term(self, tree: ast.expr, words: list[str]) -> Term:
        match tree:
            case ast.Name(id=name) if (word := words[int(name[1:])]).isidentifier():
                return self.variables.setdefault(word, variable(word, INT))
            case ast.Name(id=name):
                return const(int(words[int(name[1:])]))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return op(Kind.NEG, self._term(operand, words))
            case ast.BinOp(left=left, op=ast.Sub(), right=right):
                return minus(self._term(left, words), self._term(right, words))
            case ast.BinOp(left=left, op=how, right=right) if type(how) in _ARITHMETIC:
                return op(_ARITHMETIC[type(how)], self._term(left, words), self._term(right, words))
        raise ValueError
