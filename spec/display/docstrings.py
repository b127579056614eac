"""The sections of a definition's docstring: `Args:` and `Returns:` in Google's style, and a call under `Example:`.

A section that does not fit the definition is not read, and stays in the prose.
"""

import ast
import re
from dataclasses import dataclass, field
from functools import cache
from textwrap import dedent
from typing import Any

from opsem.spec.definitions import Definition

_SECTION = re.compile(r"^(Args|Returns|Example):\n((?:[ \t]+.*\n?)+)", re.MULTILINE)
_ITEM = re.compile(r"^(\w+(?:, \w+)*)(?: \(.*?\))?:\s(.*(?:\n\s.*)*)\n?", re.MULTILINE)


@dataclass
class Docstring:
    prose: str
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    """The meaning of each result, by its name."""
    example: dict[str, Any] | None = None
    """The arguments of a call."""


@cache
def docstring(definition: Definition) -> Docstring:
    found = Docstring(definition.doc)
    parameters = {parameter.name for parameter in definition.parameters}
    for section in _SECTION.finditer(definition.doc):
        title, body = section[1], dedent(section[2])
        items = _items(body)
        if title == "Args" and items and items.keys() <= parameters:
            found.inputs = items
        elif title == "Returns" and (outputs := _outputs(definition, items or {"out": " ".join(body.split())})):
            found.outputs = outputs
        elif title == "Example" and (example := _arguments(definition, body)) is not None:
            found.example = example
        else:
            continue
        found.prose = re.sub(r"\n{3,}", "\n\n", found.prose.replace(section[0], "")).strip()
    return found


def _items(body: str) -> dict[str, str]:
    """Nothing, unless each line is `name: meaning`, or is indented under such a line."""
    if _ITEM.sub("", body).strip():
        return {}
    return {name: " ".join(text.split()) for names, text in _ITEM.findall(body) for name in names.split(", ")}


def _outputs(definition: Definition, items: dict[str, str]) -> dict[str, str]:
    """Nothing, unless there is a new name for each result."""
    are_new = all(name.isidentifier() and name not in definition.signature.parameters for name in items)
    return items if are_new and len(items) == len(definition.trace().results) else {}


def _arguments(definition: Definition, source: str) -> dict[str, Any] | None:
    """None, unless the source is a call of the definition on literals. It is parsed, and never run."""
    try:
        call = ast.parse(re.sub(r"(?<!['\"])\binf\b", "1e999", source), mode="eval").body
        if not isinstance(call, ast.Call) or ast.unparse(call.func) != definition.name:
            return None
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return dict(definition.signature.bind(*map(ast.literal_eval, call.args), **named).arguments)
    except SyntaxError, ValueError, TypeError:
        return None
