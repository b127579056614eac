"""The source of a loop's kernel. It serves every size and layout, which it reads from a tuple of words.

An *item* is one lane of one row: a thread finds the row's place by division, and then only adds along the innermost
level. The lanes of a row are neighbouring threads, so they touch neighbouring memory. There are no atomics: a long fold
leaves a table of parts, which is folded in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from opsem.kernels.compiler.bodies import BITS, TARGET, Body
from opsem.kernels.cuda import device
from opsem.kernels.cuda.scalars import SCOPE, Scalars, combined, narrowed, neutral, stored_as, widened

GROUP = 32
"""How many rows of a table of parts one thread combines."""


class Header(NamedTuple):
    """The words after a kernel's parameters. Then come each form's start, and each level's extent and steps.

    The levels are the innermost, then the rows', and for a fold as many again for the outer levels of its terms.
    """

    rows: int
    lanes: int
    lane_period: int = 1
    row_period: int = 1
    """After how many items the lane changes, and the row."""
    chunks: int = 1
    """The turns are dealt to so many items in rotation."""
    turns: int = 1
    """The points of the outer levels of the terms."""
    span: int = 0
    """If it is not 0, each lane takes so many consecutive terms. Otherwise the lanes take them in rotation."""
    carried: int = 0
    """How many rows of the table of parts the total starts from."""
    stores: int = 1
    """Whether the total goes to the target, and not to the table."""
    resumes: int = 0
    stops: int = 0


class Kernel(NamedTuple):
    code: Any
    arrays: dict[int, str]
    """It takes its words, then each of these forms as an array of this type, then a table if it has a `kind`."""
    kind: str | None
    can_fail: bool
    """Then its last argument is an array, in which it sets the first entry."""


def _under(header: str, *lines: str | Iterable[str]) -> list[str]:
    return [f"{header}:", *[f"    {line}" for part in lines for line in ([part] if isinstance(part, str) else part)]]


def _compiled(name: str, parameters: Sequence[str], start: Iterable[str], item: Iterable[str]) -> Any:
    each = _under("while item < items", item, "item += U(cuda.gridsize(1))")
    lines = _under(f"def {name}({', '.join(parameters)})", start, "item = U(cuda.grid(1))", each)
    scope = {**SCOPE, "cuda": device.cuda, "__name__": __name__}
    exec(compile("\n".join(lines), f"<opsem {name}>", "exec"), scope)
    return device.kernel(scope[name])


@cache
def kernel(body: Body, depth: int) -> Kernel:
    """For nests of at most so many axes."""
    writer, name = _Writer(body, depth), body.mode.lower()
    item = writer.combining() if body.combine else writer.mapping()
    arrays, can_fail = dict(sorted(writer.scalars.arrays.items())), any("failed" in line for line in item)
    parameters = ["w", *[f"a{k}" for k in arrays], *["parts"] * bool(body.combine), *["failed"] * can_fail]
    start = [f"{field} = w[{body.parameters + k}]" for k, field in enumerate(Header._fields)]
    start += [*[f"n{k} = U(len(a{k}))" for k in arrays], "items = rows * lanes * chunks"]
    return Kernel(_compiled(name, parameters, start, item), arrays, writer.kind if body.combine else None, can_fail)


class _Writer:
    def __init__(self, body: Body, depth: int) -> None:
        self.body, self.depth, self.scalars = body, depth, Scalars(body)
        self.kind, self.starts = self.scalars.kind(body.value), body.parameters + len(Header._fields)
        self.dtype = self.kind if body.target == BITS else body.target
        used = [
            each.detail if each.name == "counter" else each.detail[0] for each in body.instructions if _is_form(each)
        ]
        self.forms = [TARGET, *used]

    def _word(self, level: int, form: int = -1) -> str:
        """A level's extent, or a form's step along it."""
        count = len(self.body.sizes)
        return f"w[{self.starts + count + level * (count + 1) + 1 + form}]"

    def _found(self, name: str, number: str, first: int, starts: Iterable[str]) -> list[str]:
        """The offsets at a point of some levels. Those that are not needed come last, and cost only a test."""
        lines = [f"rest = {number}", *[f"{name}{k} = {start}" for k, start in zip(self.forms, starts, strict=True)]]
        for level in range(first, first + self.depth):
            size = self._word(level)
            moves = [f"{name}{k} += digit * {self._word(level, k)}" for k in self.forms]
            divided = [f"above = rest // {size} if rest >= {size} else U(0)", f"digit = rest - above * {size}"]
            lines += _under("if rest != U(0)", divided, moves, "rest = above")
        return lines

    def _row(self) -> list[str]:
        digits = ["lane = item // lane_period % lanes", "row = item // row_period % rows"]
        return [*digits, *self._found("o", "row", 1, [f"w[{self.starts + k}]" for k in self.forms])]

    def _at(self, offsets: str, point: str) -> list[str]:
        return [f"p{k} = {offsets}{k} + {point} * {self._word(0, k)}" for k in self.forms]

    def _store(self, place: str, value: str) -> str:
        self.scalars.arrays[TARGET] = stored_as(self.dtype)
        return f"if {place} < n{TARGET}: a{TARGET}[{place}] = {narrowed(value, self.kind, self.dtype)}"

    def mapping(self) -> list[str]:
        value = f"v{self.body.value}"
        action = f"if not {value}: failed[0] = 1" if self.body.mode == "CHECK" else self._store(f"p{TARGET}", value)
        point = [*self._at("o", "k"), *self.scalars.lines(self.body.value), action, "k += lanes"]
        return [*self._row(), "k = lane", *_under(f"while k < {self._word(0)}", point)]

    def _term(self) -> list[str]:
        body, value = self.body, f"v{self.body.value}"
        lines = self.scalars.lines(body.value, body.guard, body.limit)
        total = value if body.combine == "RECURSE" else combined(str(body.combine), self.kind, "total", value)
        taken = [f"if not -v{body.limit} < {value} < v{body.limit}: failed[0] = 1"] * (body.limit is not None)
        taken.append(f"total = {total}")
        lines += taken if body.guard is None else _under(f"if v{body.guard}", taken)
        return lines + [f"if stores: {self._store(f'p{TARGET}', 'total')}".replace(": if", " and", 1)] * (
            body.mode == "SCAN"
        )

    def combining(self) -> list[str]:
        body, target = self.body, f"o{TARGET}"
        lines = [*self._row(), "turn = item // (rows * lanes)", "own = (turn * lanes + lane) * rows + row"]
        lines.append(f"total = {neutral(str(body.combine), self.kind)}")
        lines.append(
            f"if resumes and {target} < n{TARGET}: total = {widened(f'a{TARGET}[{target}]', self.dtype, self.kind)}"
        )
        if body.combine != "RECURSE":
            part = f"part = {widened('parts[own + k * rows]', self.kind, self.kind)}"
            total = f"total = {combined(str(body.combine), self.kind, 'total', 'part')}"
            lines += ["k = U(0)", *_under("while k < carried", part, total, "k += U(1)")]
        lines.append(f"end = min({self._word(0)}, lane * span + span) if span else {self._word(0)}")
        if body.stop is not None:
            stop = f"end = min(end, U(max(v{body.stop}, int64(0))))"
            lines += _under("if stops", self._at("o", "U(0)"), self.scalars.lines(body.stop), stop)
        terms = _under("while k < end", self._at("t", "k"), self._term(), "k += U(1) if span else lanes")
        found = self._found("t", "turn", 1 + self.depth, [f"o{k}" for k in self.forms])
        lines += _under("while turn < turns", found, "k = lane * span if span else lane", terms, "turn += chunks")
        lines.append("if not stores: parts[own] = total")
        return lines + (_under("else", self._store(target, "total")) if body.mode == "FOLD" else [])


def _is_form(instruction: Any) -> bool:
    return instruction.name in ("counter", "load")


@cache
def table_kernel(combine: str, kind: str, is_running: bool) -> Any:
    """Over groups of a table's rows. It leaves each group's total in `upper`.

    A running one starts from `upper` instead, if there are several groups, and replaces each entry by all before it.
    """
    start = ["count, rows = w[0], w[1]", f"items = (count + U({GROUP - 1})) // U({GROUP}) * rows"]
    item = [f"first = item // rows * U({GROUP})", "k = first * rows + item % rows", f"total = {neutral(combine, kind)}"]
    item += [f"if count > U({GROUP}): total = {widened('upper[item]', kind, kind)}"] * is_running
    step = [f"part = {widened('table[k]', kind, kind)}", *["table[k] = total"] * is_running]
    step += [f"total = {combined(combine, kind, 'total', 'part')}", "k += rows"]
    item += _under(f"while k < min(first + U({GROUP}), count) * rows", step)
    return _compiled("table", ["w", "table", "upper"], start, item + ["upper[item] = total"] * (not is_running))
