"""Shapes and sizes as users type them."""

import ast
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from opsem.spec import SpecError
from opsem.spec.simplify import minus, op
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, const, variable

_ARITHMETIC = {ast.Add: Kind.ADD, ast.Mult: Kind.MUL}


def items(text: str) -> list[str]:
    """The parts between commas that no bracket holds, after one pair of outer brackets is taken off."""
    text = text.strip()
    parts, depth, is_wrapped = [""], 0, text[:1] + text[-1:] in ("()", "[]")
    for position, letter in enumerate(text):
        depth += (letter in "([") - (letter in ")]")
        is_wrapped &= depth > 0 or position == len(text) - 1
    for letter in text[1:-1] if is_wrapped else text:
        depth += (letter in "([") - (letter in ")]")
        if letter in ",;" and depth == 0:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in (parts if parts[-1].strip() else parts[:-1])]


def _typed_sizes(text: str) -> list[str]:
    parts = items(text)
    if len(parts) != 1 or "," in text:
        return parts
    if re.fullmatch(r"(\d+|[a-z])(\s*x\s*(\d+|[a-z]))+", parts[0], re.IGNORECASE):
        return re.findall(r"\s*(\d+|[a-z])\s*(?:x|$)", parts[0], re.IGNORECASE)
    if re.search(r"\wx\d", parts[0]):
        raise SpecError(f"{text!r} could be one size or several: write commas, as in batch,3 or (idx1,)")
    return re.split("×", parts[0])


class Symbols:
    """Reads sizes, with one variable for each name."""

    def __init__(self) -> None:
        self.variables: dict[str, Term] = {}

    def shape(self, given: Any) -> list[Term]:
        given = getattr(given, "shape", given)
        if isinstance(given, str):
            given = _typed_sizes(given)
        if not isinstance(given, Iterable) or isinstance(given, set | dict | bytes):
            raise SpecError(f"expected a shape, such as (2, 'n'), not {given!r}")
        return [self.size(size) for size in given]

    def size(self, given: Any) -> Term:
        if isinstance(given, Integral) and not isinstance(given, bool):
            return const(int(given))
        if isinstance(given, str):
            # A name may be one of Python's keywords, such as `in`, so Python's parser is shown other names.
            words = re.findall(r"\w+", given)
            numbers = iter(range(len(words)))
            try:
                return self._term(
                    ast.parse(re.sub(r"\w+", lambda _: f"w{next(numbers)}", given).strip(), mode="eval").body, words
                )
            except (SyntaxError, ValueError):
                pass
        raise SpecError(f"expected an integer, a name, or a sum or product of them such as 2*n+1, not {given!r}")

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
