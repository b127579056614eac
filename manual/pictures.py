"""SVG pictures: the cells of an example, and sums as trees. They need no script."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import count
from typing import Any

import numpy as np

from opsem.manual.worked import Cell, Example, feeds, written
from opsem.proofs.core.exact import Lazy, exact, listed
from opsem.reference.dtypes import Array
from opsem.spec import Definition

_NARROWEST, _HIGH, _GAP = 28, 26, 10
_MOST_WIDTH = 440
"""Tensors go on to another row here, so that a phone need not shrink a picture much."""
_DIGIT = 7.7
"""The width of a digit at 12 px in DejaVu Sans, which is among the widest fonts."""
_Point = tuple[float, float]
_Box = tuple[float, float, float]
"""A cell's left, top and width."""

# A picture has its own paper and ink, so that it reads alike on a dark page.
_STYLE = """
.opsem text{font:12px sans-serif;fill:#1c2128;text-anchor:middle;pointer-events:none}
.opsem .name{font:600 13px monospace;text-anchor:start}
.opsem rect{stroke:#8c959f}
.opsem rect.highlighted{fill:#ffe566;stroke:none}
.opsem path{fill:none;stroke:#1c2128}
.opsem .feed{visibility:hidden;pointer-events:none}
.opsem .box{stroke-width:2.5}
.opsem .line{opacity:.3}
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


def _cell(box: _Box, text: str, fill: str) -> str:
    x, y, wide = box
    frame = f'<rect x="{x:g}" y="{y:g}" width="{wide:g}" height="{_HIGH}" fill="{fill}"/>'
    return frame + _text(x + wide / 2, y + _HIGH / 2 + 4, text)


def _offsets(shape: tuple[int, ...], wide: float) -> dict[tuple[int, ...], _Point]:
    """The last axis runs across and the one before it down. Blocks of these go across, or down if they are wide."""
    steps: list[_Point] = []
    width, height = wide, float(_HIGH)
    for back, size in enumerate(reversed(shape)):
        gap = _GAP * (back // 2)
        if back == 0 or (back % 2 == 0 and (width + gap) * size <= _MOST_WIDTH):
            steps.append((width + gap, 0))
            width = (width + gap) * size - gap
        else:
            steps.append((0, height + gap))
            height = (height + gap) * size - gap
    return {index: tuple(np.reshape(steps, (-1, 2)).T @ index[::-1]) for index in np.ndindex(shape)}


def _arranged(tensors: Mapping[str, Array], top: float, boxes: dict[Cell, _Box], parts: list[str]) -> _Point:
    """Places tensors in rows, each under its name, with cells as wide as its longest number. Gives the far corner."""
    left, right, bottom = float(_GAP), 0.0, top
    for label, array in tensors.items():
        wide = max([_NARROWEST, *[2 * round(_DIGIT * len(_number(value)) / 2) + 6 for value in array.flat]])
        offsets, name = _offsets(array.shape, wide), label if array.size else f"{label} is empty"
        width = max([8 * len(name), *[x + wide for x, _ in offsets.values()]])
        if left > _GAP and left + width > _MOST_WIDTH:
            left, top = _GAP, bottom + _GAP
        parts.append(_text(left, top + 12, name, ' class="name"'))
        boxes.update({(label, index): (left + x, top + 18 + y, wide) for index, (x, y) in offsets.items()})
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
    return "TF"[not value] if isinstance(value, np.bool_) else written(value)


def cells(example: Example) -> str:
    """Inputs above and results below. One output cell shows what feeds it: that under the pointer, if any."""
    fed, inputs = feeds(example), example.inputs
    given: dict[Cell, _Box] = {}
    results: dict[Cell, _Box] = {}
    parts: list[str] = []
    width, middle = _arranged(inputs, _GAP, given, parts)
    below, height = _arranged(example.results, middle + 2 * _GAP, results, parts)
    # An index that picks a row feeds all of it, which would hide where each value goes.
    values = {cell: [source for source in fed[cell] if inputs[source[0]].dtype.kind == "f"] for cell in fed}
    colours = _colours(values if any(values.values()) else fed)
    for arrays, boxes in ((inputs, given), (example.results, results)):
        for (label, index), box in boxes.items():
            parts.append(_cell(box, _number(arrays[label][index]), colours.get((label, index), "#f6f8fa")))
    first = max(reversed(fed), key=lambda cell: (len(values[cell]), len(fed[cell])), default=None)
    for cell, (x, y, wide) in results.items():
        starts = [given[source] for source in fed[cell]]
        frames = "".join(f"M{a:g} {b:g}h{w:g}v{_HIGH}h-{w:g}z" for a, b, w in [*starts, (x, y, wide)])
        lines = "".join(f"M{a + w / 2:g} {b + _HIGH:g}L{x + wide / 2:g} {y:g}" for a, b, w in starts)
        parts.append(
            f'<g class="out{" first" * (cell == first)}" tabindex="0">'
            f'<rect x="{x:g}" y="{y:g}" width="{wide:g}" height="{_HIGH}" opacity="0"/>'
            f'<path class="feed line" d="{lines}"/><path class="feed box" d="{frames}"/></g>'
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
_CELLS, _LEAF = 7, 46


def tree(definition: Definition) -> tuple[str, str] | None:
    """A caption and a picture, made by running the definition with an addition that only pairs its operands."""
    counts = _TREES.get(definition.name)
    if counts is None or definition.function.__module__ != "opsem.spec.theory.trees":
        return None
    given = {"add": lambda a, b: (a, b), "row": listed(range(_CELLS)), **counts}
    trace = definition.trace()
    result = exact(trace.results[0], {variable: given[variable.payload] for variable in trace.variables})
    parts: list[str] = []
    places = count(_GAP, _LEAF + _GAP)
    bottom = max(_grown(root, places, parts)[1] for root in (result if isinstance(result, Lazy) else [result]))
    caption = f"With {', '.join(f'{name} = {n}' for name, n in {**counts, 'row.len': _CELLS}.items())}:"
    return caption, _svg(next(places), bottom + _GAP, caption, parts)


def _grown(node: Any, places: Iterator[int], parts: list[str]) -> _Point:
    """Draws a tree with its leaves along the top, and gives the point under its root."""
    if not isinstance(node, tuple):
        left = next(places)
        parts.append(_cell((left, _GAP, _LEAF), f"row[{node}]", "hsl(210,75%,85%)"))
        return left + _LEAF / 2, _GAP + _HIGH
    (a, above_a), (b, above_b) = (_grown(child, places, parts) for child in node)
    x, y = (a + b) // 2, max(above_a, above_b) + 20
    parts.append(f'<path d="M{a:g} {above_a:g}V{y:g}H{b:g}V{above_b:g}"/>')
    parts.append(f'<circle cx="{x:g}" cy="{y:g}" r="9" fill="#fff" stroke="#1c2128"/>{_text(x, y + 4, "+")}')
    return x, y + 9
