"""The Python source of a program, with each value computed once."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

from opsem.reference.dtypes import FLOAT64
from opsem.reference.runtime import functions, groups, numbers, reductions, scatters, segments, tensors

MODULES = numbers, functions, tensors, reductions, scatters, segments, groups

RUNTIME: dict[str, Any] = {name: value for module in MODULES for name, value in vars(module).items()} | {"F": FLOAT64}
"""The names that generated code may use."""

_Value = TypeVar("_Value")

temporaries = re.compile(r"\bt\d+\b").findall


def listed(items: Iterable[str], brackets: str = "()") -> str:
    return "".join([brackets[0], *[f"{item}, " for item in items], brackets[1]])


class Source:
    """Lines of one function. No text of the user's gets in: names are made up here, and constants are objects."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.facts: frozenset[Hashable] = frozenset()
        """What holds at this line. A value is reused wherever all that held when it was computed holds again."""
        self._lines: list[tuple[int, str, bool]] = []
        self._depth, self._in_loop = 1, False
        self._known: dict[Hashable, list[tuple[frozenset[Hashable], Any]]] = {}
        self._numbers = count()

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def write(self, line: str) -> None:
        self._lines.append((self._depth, line, self._in_loop))

    def remembered(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        value: _Value
        for facts, value in self._known.get(key, ()):
            if facts <= self.facts:
                return value
        value = compute()
        self._known.setdefault(key, []).append((self.facts, value))
        return value

    def variable(self, expression: str) -> str:
        """A new name, which later lines may assign to."""
        name = self.name()
        self.write(f"{name} = {expression}")
        return name

    def let(self, expression: str) -> str:
        if expression.isidentifier() or expression.removeprefix("-").isdigit():
            return expression
        return self.remembered(expression, lambda: self.variable(expression))

    @contextmanager
    def block(self, header: str, *facts: Hashable) -> Iterator[None]:
        """The lines under an `if` or a `for`, inside which the facts hold."""
        saved = self.facts, self._depth, self._in_loop
        self.write(f"{header}:")
        self.facts, self._depth = self.facts.union(facts), self._depth + 1
        self._in_loop = self._in_loop or header.startswith("for")
        yield
        self.facts, self._depth, self._in_loop = saved

    def either(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str], *facts: Hashable) -> str:
        """The name of one of two values. Only the lines of that one are run. The facts hold in the first."""
        result = self.name()
        for header, compute, known in ((f"if {condition}", then, facts), ("else", otherwise, ())):
            with self.block(header, *(known or [object()])):
                self.write(f"{result} = {compute()}")
        return result

    def function(self, parameters: list[str]) -> Any:
        """It lets go of each temporary after its last use, so that large arrays do not pile up."""
        lines, used_later = [], set[str]()
        for depth, line, in_loop in reversed(self._lines):
            last = sorted(set(temporaries(line)) - used_later)
            used_later.update(last)
            if last and not in_loop and "(" in line and not line.endswith(":") and "return" not in line:
                line += f"; {' = '.join(last)} = None"
            lines.append("    " * depth + line)
        text, scope = "\n".join([f"def run({', '.join(parameters)}):", *reversed(lines)]), RUNTIME | self.constants
        exec(compile(text, "<opsem program>", "exec"), scope)
        return scope["run"]
