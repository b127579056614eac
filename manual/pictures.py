"""SVG pictures: the cells of an example, and sums as trees. They need no script."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import count
from typing import Any

import numpy as np

from opsem.manual.worked import Cell, Example, feeds
from opsem.proofs.core.exact import Lazy, exact, listed
from opsem.reference.dtypes import Array
from opsem.spec import Definition

_WIDE, _HIGH, _GAP, _MOST_WIDTH = 40, 26, 10, 520
_Point = tuple[float, float]

# A picture has its own paper and ink, so that it reads alike on a dark page.
_STYLE = """
.opsem text{font:12px sans-serif;fill:#1c2128;text-anchor:middle;pointer-events:none}
.opsem .name{font:600 13px monospace;text-anchor:start}
.opsem rect{stroke:#8c959f}
.opsem path{fill:none;stroke:#1c2128}
.opsem .feed{visibility:hidden;pointer-events:none}
.opsem .box{stroke-width:2.5}
.opsem .line{opacity:.45}
.opsem .out{outline:none;cursor:pointer}
.opsem .first .feed{visibility:visible}
.opsem:has(.out:hover,.out:focus) .first .feed{visibility:hidden}
.opsem .out:hover .feed,.opsem:not(:has(.out:hover)) .out:focus .feed{visibility:visible!important}
""".replace("\n", "")


def _svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    size = f'width="{width:g}" height="{height:g}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="opsem" role="img" aria-label="{escape(title)}" {size} '
        f'viewBox="0 0 {width:g} {height:g}"><style>{_STYLE}</style>'
        f'<rect {size} rx="6" fill="#fff" style="stroke:none"/>{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{more}>{escape(text)}</text>'


def _cell(corner: _Point, text: str, fill: str) -> str:
    x, y = corner
    box = f'<rect x="{x:g}" y="{y:g}" width="{_WIDE}" height="{_HIGH}" fill="{fill}"/>'
    return box + _text(x + _WIDE / 2, y + _HIGH / 2 + 4, text)


def _offsets(shape: tuple[int, ...]) -> dict[tuple[int, ...], _Point]:
    """The last axis runs across and the one before it down. Earlier axes do the same with whole blocks."""
    steps, extent = [], [float(_WIDE), float(_HIGH)]
    for back, size in enumerate(reversed(shape)):
        gap = _GAP * (back // 2)
        steps.append(extent[back % 2] + gap)
        extent[back % 2] = steps[-1] * size - gap
    places = {index: [k * step for k, step in zip(index[::-1], steps, strict=True)] for index in np.ndindex(shape)}
    return {index: (sum(moves[::2]), sum(moves[1::2])) for index, moves in places.items()}


def _arranged(tensors: Mapping[str, Array], top: float, corners: dict[Cell, _Point], parts: list[str]) -> _Point:
    """Places tensors in rows, each under its name. Gives the far corner."""
    left, right, bottom = float(_GAP), 0.0, top
    for label, array in tensors.items():
        offsets, name = _offsets(array.shape), label if array.size else f"{label} is empty"
        width = max([8 * len(name), *[x + _WIDE for x, _ in offsets.values()]])
        if left > _GAP and left + width > _MOST_WIDTH:
            left, top = _GAP, bottom + _GAP
        parts.append(_text(left, top + 12, name, ' class="name"'))
        corners.update({(label, index): (left + x, top + 18 + y) for index, (x, y) in offsets.items()})
        bottom = max([bottom, top + 18, *[top + 18 + y + _HIGH for _, y in offsets.values()]])
        right, left = max(right, left + width), left + width + 3 * _GAP
    return right + _GAP, bottom + _GAP


def _colours(fed: Mapping[Cell, list[Cell]]) -> dict[Cell, str]:
    """Cells that are linked, however indirectly, share a colour."""
    groups: list[set[Cell]] = []
    for cell, sources in fed.items():
        linked = [group for group in groups if not group.isdisjoint(sources)]
        groups = [group for group in groups if group not in linked]
        groups += [{cell, *sources}.union(*linked)] * bool(sources)
    groups.sort(key=min)
    return {
        cell: f"hsl({(210 + 137 * k) % 360},75%,{(85, 76)[k // 5 % 2]}%)" for k, g in enumerate(groups) for cell in g
    }


def _number(value: Any) -> str:
    if isinstance(value, bool):
        return "TF"[not value]
    return (
        f"{value + 0:.3f}".rstrip("0").rstrip(".")[:5].rstrip(".") if 1e-3 <= abs(value) < 1e4 else f"{value + 0:.0g}"
    )


def cells(example: Example) -> str:
    """Inputs above and results below. One output cell shows what feeds it: that under the pointer, if any."""
    fed, inputs = feeds(example), example.inputs
    corners: dict[Cell, _Point] = {}
    results: dict[Cell, _Point] = {}
    parts: list[str] = []
    width, middle = _arranged(inputs, _GAP, corners, parts)
    below, height = _arranged(example.results, middle + 2 * _GAP, results, parts)
    # An index that picks a row feeds all of it, which would hide where each value goes.
    values = {cell: [source for source in fed[cell] if inputs[source[0]].dtype.kind == "f"] for cell in fed}
    colours = _colours(values if any(values.values()) else fed)
    for cell, corner in corners.items():
        parts.append(_cell(corner, _number(inputs[cell[0]][cell[1]].item()), colours.get(cell, "#f6f8fa")))
    drawn = {
        cell: _cell(corner, _number(example.results[cell[0]][cell[1]].item()), colours.get(cell, "#f6f8fa"))
        for cell, corner in results.items()
    }
    parts += drawn.values()
    first = max(reversed(fed), key=lambda cell: (len(values[cell]), len(fed[cell])), default=None)
    for cell, (x, y) in results.items():
        starts = [corners[source] for source in fed[cell]]
        boxes = "".join(f"M{a:g} {b:g}h{_WIDE}v{_HIGH}h-{_WIDE}z" for a, b in [*starts, (x, y)])
        lines = "".join(f"M{a + _WIDE / 2:g} {b + _HIGH:g}L{x + _WIDE / 2:g} {y:g}" for a, b in starts)
        parts.append(
            f'<g class="out{" first" * (cell == first)}" tabindex="0">'
            f'<rect x="{x:g}" y="{y:g}" width="{_WIDE}" height="{_HIGH}" opacity="0"/>'
            f'<path class="feed line" d="{lines}"/><path class="feed box" d="{boxes}"/></g>'
        )
    return _svg(max(width, below), height, "Which input cells feed which output cells", parts)


_TREES: Mapping[str, Mapping[str, int]] = {
    "spass": {},
    "passes": {"r": 2},
    "tree": {},
    "bal": {"p": 2, "i": 1},
    "blocks": {"p": 1, "k": 3, "lo": 0},
    "left_to_right": {"n": 7},
}
"""The sums of the theory that are drawn, and their arguments beside the addition and the row."""
_CELLS = 7


def tree(definition: Definition) -> tuple[str, str] | None:
    """A caption and a picture, made by running the definition with an addition that only pairs its operands."""
    counts = _TREES.get(definition.name)
    if counts is None or definition.function.__module__ != "opsem.spec.theory.trees":
        return None
    given = {"add": lambda a, b: (a, b), "row": listed(range(_CELLS)), **counts}
    trace = definition.trace()
    result = exact(trace.results[0], {variable: given[variable.payload] for variable in trace.variables})
    parts: list[str] = []
    places = count(_GAP, _WIDE + _GAP)
    bottom = max(_grown(root, places, parts)[1] for root in (result if isinstance(result, Lazy) else [result]))
    caption = f"With {', '.join(f'{name} = {n}' for name, n in {**counts, 'row.len': _CELLS}.items())}:"
    return caption, _svg(next(places), bottom + _GAP, caption, parts)


def _grown(node: Any, places: Iterator[int], parts: list[str]) -> _Point:
    """Draws a tree with its leaves along the top, and gives the point under its root."""
    if not isinstance(node, tuple):
        left = next(places)
        parts.append(_cell((left, _GAP), f"row[{node}]", "hsl(210,75%,85%)"))
        return left + _WIDE / 2, _GAP + _HIGH
    (a, above_a), (b, above_b) = (_grown(child, places, parts) for child in node)
    x, y = (a + b) // 2, max(above_a, above_b) + 20
    parts.append(f'<path d="M{a:g} {above_a:g}V{y:g}H{b:g}V{above_b:g}"/>')
    parts.append(f'<circle cx="{x:g}" cy="{y:g}" r="9" fill="#fff" stroke="#1c2128"/>{_text(x, y + 4, "+")}')
    return x, y + 9
