"""Triton's IR as plain objects, read from MLIR's generic text, in which every operation is written the same way."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

_NAME = r"%[\w.$-]+"
_HEAD = re.compile(r'(?:(?P<results>%[^=]*) = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)(?:\[(?P<successors>[^]]*)])?')
_TYPE = r"(?:tensor<(?:\d+x)+)?(?:!tt\.ptr<)*\w+(?:, \d+)?>*"
_PROPERTY = re.compile(r'(?:{|, )(\w+)(?: = (@?"[^"]*"|\w+<[^>]*>|[^ ,}]+))?')
_OWN_FILES = (os.path.join("triton", "language", ""), os.path.join("triton", "runtime", ""))
"""A line in these is part of `tl`, and the user wants the line that calls it."""


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str
    """As MLIR spells it: i1, i32, f32, bf16, f8E5M2. For a pointer, what it points at."""
    is_pointer: bool = False

    @property
    def is_float(self) -> bool:
        return not self.is_pointer and self.element[0] in "fb"


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False)
class Value:
    type: Type
    op: Op | None = None
    """What computes it. None for an argument of a block."""


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    properties: dict[str, str]
    """Each as it is written, without its type. A flag is empty."""
    results: list[Value] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)
    """The blocks of each, its entry first. A call has its function's body as its one region."""
    successors: list[Block] = field(default_factory=list)
    location: Location = field(default=Location("?", 0))

    @property
    def type(self) -> Type:
        return self.results[0].type

    def number(self, name: str) -> int:
        return int(self.properties[name])

    def numbers(self, name: str) -> list[int]:
        """Of a property such as `array<i32: 1, 0>`."""
        return [int(number) for number in re.findall(r"[:,] (\d+)", self.properties[name])]

    def text(self, name: str) -> str:
        return _unescaped(self.properties[name].lstrip("@").strip('"'))

    def body(self, region: int = 0) -> Block:
        return self.regions[region][0]

    def passed_to_successors(self) -> list[list[Value]]:
        if len(self.successors) == 1:
            return [self.operands]
        end = 1 + self.numbers("operandSegmentSizes")[1]
        return [self.operands[1:end], self.operands[end:]]

    def walk(self) -> Iterator[Op]:
        """Every operation inside it, at any depth."""
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield op
                    yield from op.walk()


def _unescaped(text: str) -> str:
    """MLIR writes a byte that is not plain ASCII as a backslash and two hexadecimal digits."""
    return unquote(text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))


@cache
def _type(text: str) -> Type:
    shape = re.match(r"tensor<((?:\d+x)+)", text)
    element = re.findall(r"(?:^|\dx|<)([a-z]+\d\w*)(?:,|>|$)", text)
    sizes = tuple(map(int, shape[1].split("x")[:-1])) if shape else ()
    return Type(sizes, element[-1] if element else text, "!tt.ptr" in text)


class _Reader:
    def __init__(self, text: str) -> None:
        self._aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
        self._lines = (line.strip() for line in text.splitlines() if not line.startswith(("#", "//")))
        self._values: dict[str, Value] = {}
        self._blocks: dict[str, Block] = {}
        self._locations: dict[str, Location] = {}

    def op(self, line: str | None = None) -> Op:
        line = line or next(self._lines)
        head = _HEAD.match(line)
        if head is None:
            raise ValueError(f"this line of Triton's IR cannot be read: {line:.200}")
        operands = [self._values[name] for name in re.findall(rf"{_NAME}(?:#\d+)?", head["operands"])]
        op = Op(head["name"], operands, dict(_PROPERTY.findall(line[head.end() :].partition("}>")[0])))
        op.successors = [self._block(label) for label in re.findall(r"\^\w+", head["successors"] or "")]
        while line.endswith("{"):
            line = self._region(op)
        types, _, location = line.rpartition(" -> ")[2].partition(" loc(")
        op.results = [Value(_type(text), op) for text in re.findall(_TYPE, types)]
        op.location = self._location(location)
        if name := re.match(_NAME, head["results"] or ""):
            self._values |= {f"{name[0]}#{k}": result for k, result in enumerate(op.results)}
            self._values[name[0]] = op.results[0]
        return op

    def _block(self, label: str) -> Block:
        return self._blocks.setdefault(label, Block())

    def _region(self, op: Op) -> str:
        """Returns the line that closes it."""
        outer, self._blocks = self._blocks, {}
        blocks: list[Block] = []
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                blocks.append(self._block(re.split(r"[(:]", line)[0]))
                for name, text in re.findall(rf"({_NAME}): ({_TYPE})", line):
                    self._values[name] = Value(_type(text))
                    blocks[-1].arguments.append(self._values[name])
            else:
                blocks = blocks or [Block()]
                blocks[-1].ops.append(self.op(line))
        op.regions.append(blocks)
        self._blocks = outer
        return line

    def _location(self, text: str) -> Location:
        if text not in self._locations:
            places = [*self._places(text)]
            users = [place for place in places if not any(folder in place.file for folder in _OWN_FILES)]
            self._locations[text] = (users or places or [Location("?", 0)])[0]
        return self._locations[text]

    def _places(self, text: str) -> Iterator[Location]:
        """Innermost first."""
        for alias, file, line in re.findall(r'(#loc\d*)|"([^"]+)":(\d+)', text):
            if alias:
                yield from self._places(self._aliases[alias])
            else:
                yield Location(_unescaped(file), int(line))


def read(text: str) -> Op:
    """The kernel's own function, of a module in generic form."""
    module = _Reader(text).op()
    functions = {function.text("sym_name"): function for function in module.body().ops}
    for call in [op for op in module.walk() if op.name == "tt.call"]:
        call.regions = functions[call.text("callee")].regions
    return next(function for function in functions.values() if function.text("sym_visibility") == "public")
