"""The values of `opsem check`'s options, as users type them. Each function takes all that one option was given."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from opsem.cli import WrongCall
from opsem.inference.reading import typed_sizes


def words(given: Iterable[str]) -> list[str]:
    return [word for text in given for word in re.split(r"[,\s]+", text) if word]


def _number(word: str, example: str = "2x3") -> int:
    if not word.removeprefix("-").isdecimal():
        raise WrongCall(f"expected whole numbers, as in {example}, not {word!r}")
    return int(word)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_number, typed_sizes(text)))


def ranks(given: Iterable[str]) -> list[int]:
    return [_number(word, "--rank 1,2") for text in given for word in typed_sizes(text)]


def _value(text: str) -> Any:
    if re.fullmatch(r"\d+([x×]\d+)+", text):  # first, since Python reads 0x3 as a number
        return _shape(text)
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except ValueError, SyntaxError:
        return float(text) if text in ("inf", "+inf", "-inf") else text


def _pairs(example: str, given: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given:
        before, *parts = re.split(r"[,;\s]*([A-Za-z_]\w*(?:\[\d+\])?)\s*=\s*", text.strip())
        if before or not parts:
            raise WrongCall(f"expected NAME=VALUE, as in {example}, not {text!r}")
        found |= zip(parts[::2], parts[1::2], strict=True)
    return found


def fixed(given: Iterable[str]) -> dict[str, Any]:
    return {name: _value(text) for name, text in _pairs("--fix axis=-1", given).items()}


def further(given: Iterable[str]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for text in given:
        for name, value in _pairs("--also reduction=sum", [text]).items():
            found.setdefault(name, []).append(_value(value))
    return found


def named_dtypes(given: Iterable[str]) -> dict[str, str]:
    return _pairs("--dtype-of weight=float32", given)


def receivers(given: Iterable[str]) -> list[str | None]:
    return [None if word.lower() == "none" else word for word in words(given)]


def sizes(given: Iterable[str]) -> dict[str, list[Any]]:
    return {
        name: [... if size == "..." else None if size in ("_", "None") else _number(size) for size in typed_sizes(text)]
        for name, text in _pairs("--sizes q=...,64", given).items()
    }


def shapes(given: Iterable[str]) -> list[Any]:
    return [
        {name: _shape(shape) for name, shape in _pairs("--shape 'a=2x3 b=3x4'", [text]).items()}
        if "=" in text
        else [*map(_shape, text.split(";"))]
        for text in given
    ]
