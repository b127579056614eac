"""A small call of an operator that shows what it does, and which input cells feed which output cells in it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, product
from random import Random
from typing import Any

import numpy as np

from opsem.differential.cases import built
from opsem.differential.errors import UsageError
from opsem.differential.generating.frames import Recipe
from opsem.differential.generating.space import Space
from opsem.differential.settings import settings_from
from opsem.reference.calls import Call
from opsem.reference.dtypes import FLOAT64, Array
from opsem.spec import Definition, DefinitionError, Operator, SpecError
from opsem.spec.display.docstrings import docstring
from opsem.spec.display.statements import result_names
from opsem.spec.sorts import REAL, Sort
from opsem.spec.terms import Term

type Cell = tuple[str, tuple[int, ...]]
"""A tensor's label, and an index."""

_TRIES, _FRAMES, _MOST_CELLS = 240, 8, 300
_SIZES = ((2, 3, 3, 4), (1, 2, 2, 3, 4, 5), (1, 1, 2, 3, 4))
_SIGNED = (1, 2, 3, 4, -1, -2, -3)
_STEPS = (100, -100, 1, -1, 2, -2, 3, -3)


@dataclass(frozen=True)
class Example:
    call: Call
    arguments: Mapping[str, Any]
    results: Mapping[str, Array]

    @property
    def inputs(self) -> dict[str, Array]:
        return {label: array for name, value in self.arguments.items() for label, array in _labelled(name, value)}

    @property
    def is_small(self) -> bool:
        """Whether it can be shown cell by cell. An operator may require a width of 4,096."""
        return sum(array.size for array in (*self.inputs.values(), *self.results.values())) <= _MOST_CELLS


def _labelled(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list):
        for k, item in enumerate(value):
            yield from _labelled(f"{name}[{k}]", item)
    elif isinstance(value, np.ndarray):
        yield name, value


def run(operator: Operator, arguments: Mapping[str, Any]) -> Example | None:
    try:
        call = Call(operator, **arguments)
        result = call.evaluate()
    except SpecError:
        return None
    named = zip(result_names(call.trace), result if call.trace.is_tuple else [result], strict=True)
    return Example(call, arguments, {label: array for pair in named for label, array in _labelled(*pair)})


def _refilled(value: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(value, list):
        return [_refilled(item, numbers) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return np.fromiter(numbers, FLOAT64, value.size).reshape(value.shape)
    return value


def _filled(operator: Operator, arguments: Mapping[str, Any], moves: bool, random: Random) -> Example | None:
    """With values that are easy to follow, if they are valid and give finite results."""
    signed = chain.from_iterable(random.sample(_SIGNED, len(_SIGNED)) for _ in count())
    fills: list[Iterator[int]] = [count(1)] if moves else [signed, count(1)]
    for fill in fills:
        found = run(operator, {name: _refilled(value, fill) for name, value in arguments.items()})
        if found and all(np.isfinite(array).all() for array in found.results.values()):
            return found
    return run(operator, arguments)


def _commonest_share(array: Array) -> float:
    return float(np.unique(array, return_counts=True)[1].max() / array.size) if array.size else 0


def _dullness(example: Example) -> float:
    """An example should fit a picture, have no part that does nothing, and have results that are easy to check."""
    inputs, results = example.inputs.values(), example.results.values()
    arrays, cells = [*inputs, *results], np.concatenate([[], *[array.ravel().astype(FLOAT64) for array in results]])
    numbers = [n for v in example.arguments.values() for n in (v if type(v) is tuple else [v]) if np.isscalar(n)]
    indices = [array for array in inputs if array.dtype.kind != "f"]
    largest = max(cells.size, *[array.size for array in inputs], 1)
    faults = {
        "not finite": 50 * (not np.isfinite(cells).all()),
        "empty": 8 * sum(array.size == 0 for array in arrays) + 50 * (cells.size == 0),
        "size": 2 * abs(math.log(largest / 14)) + sum(array.size for array in arrays) / 20,
        "rank": 1.5 * abs(max([array.ndim for array in arrays], default=0) - 2),
        "flat": sum(array.shape[-2:].count(1) + (array.size == 1) for array in arrays),
        "square": 0.3 * sum(array.ndim == 2 and len({*array.shape}) == 1 for array in arrays),
        "unchanged": 6 * any(np.array_equal(a, b) for a, b in product(inputs, results)),
        "idle": sum({0: 1.2, 1: 1.0, -1: 0.0}.get(n, 0.1 * abs(n)) for n in numbers if isinstance(n, int)),
        "few parts": 2 * any("[" in label for label in (*example.inputs, *example.results)) * max(0, 5 - len(arrays)),
        "batches": sum(math.log(max(1, math.prod(array.shape[:-2]))) for array in arrays),
        "monotonous": 2 * _commonest_share(cells) + 6 * sum(map(_commonest_share, indices)),
        "saturated": 4 * np.sum((cells != np.rint(cells)) & (abs(cells - np.rint(cells)) < 0.005)) / (cells.size + 1),
        "long numbers": math.log10(1 + max([np.abs(array).max(initial=0) for array in indices], default=0)),
    }
    return float(sum(faults.values()))


def _typed(literal: Any, sort: Any) -> Any:
    """A literal as the kind of value that its parameter takes. `sort` is the value itself, for an option."""
    if not (isinstance(sort, Sort) and sort.parts):
        return literal
    if not sort.is_tensor:
        items = [_typed(item, sort.element) for item in literal]
        return items if sort.element.parts else tuple(items)
    array = np.array(literal)
    return array.astype(FLOAT64) if sort.element is REAL else array


def declared(definition: Definition) -> tuple[dict[str, Any], Any] | None:
    """The arguments of the call in the docstring, and its result."""
    literals = docstring(definition).example
    if literals is None:
        return None
    try:
        sorts = dict(zip(definition.signature.parameters, definition.variant(literals), strict=True))
        arguments = {name: _typed(literal, sorts[name]) for name, literal in literals.items()}
        return arguments, Call(definition, **arguments).evaluate()
    except (ValueError, TypeError) as error:
        raise DefinitionError(f"the example in the docstring of {definition.name} is no valid call: {error}") from None


@np.errstate(all="ignore")
def example(operator: Operator) -> Example | None:
    """That of the docstring, or else one that is searched for. None if the operator is defined at no small case."""
    given = declared(operator)
    return run(operator, given[0]) if given else least_dull(operator)


def least_dull(operator: Operator) -> Example | None:
    """Among the tester's small cases: some at random, then variations on the best so far."""
    try:
        space = Space(operator, settings_from({}).domains(operator)[0], 0, 3 * _FRAMES, 4)
    except UsageError:
        return None
    frames, random = sorted(space.frames, key=lambda frame: abs(frame.rank - 2.2))[:_FRAMES], Random(0)
    best, least, origin = None, math.inf, None
    for turn in range(_TRIES):
        frame, kept = frames[turn % len(frames)], dict[Term, int]()
        if origin and turn > _TRIES // 3:
            frame = origin.frame
            kept = {role: origin.sizes[role] for role in frame.dims if random.random() > 0.35}
        sizes = space.sized(frame, kept, random.choice(_SIZES), 200, FLOAT64, random)
        case = None if sizes is None else built(operator, frame, sizes, Recipe(FLOAT64, "counting", turn))
        found = case and _filled(operator, case.arguments, space.moves, random)
        if case and found and (dullness := _dullness(found)) < least:
            best, least, origin = found, dullness, case.origin
        if best and not best.is_small and turn >= len(frames):
            break
    return best


def _with_cell(value: Any, array: Array, index: tuple[int, ...], step: int) -> Any:
    if isinstance(value, list):
        return [_with_cell(item, array, index, step) for item in value]
    if value is not array:
        return value
    changed = array.copy()
    changed[index] = not array[index] if array.dtype.kind == "b" else array[index] + step
    return changed


@np.errstate(all="ignore")
def feeds(example: Example) -> dict[Cell, list[Cell]]:
    """For each output cell, the input cells that change it when one alone changes, in a way that keeps all shapes."""
    operator, shapes = example.call.trace.definition, {label: a.shape for label, a in example.results.items()}
    assert isinstance(operator, Operator)
    found: dict[Cell, dict[Cell, None]] = {(label, i): {} for label in shapes for i in np.ndindex(shapes[label])}
    for source, array in example.inputs.items():
        for index, step in product(np.ndindex(array.shape), _STEPS):
            other = run(operator, {name: _with_cell(v, array, index, step) for name, v in example.arguments.items()})
            if other and {label: result.shape for label, result in other.results.items()} == shapes:
                for label, result in other.results.items():
                    same = np.isclose(result, example.results[label], rtol=1e-11, atol=1e-13, equal_nan=True)
                    for place in np.argwhere(~same).tolist():
                        found[label, tuple(place)][source, index] = None
    return {cell: list(sources) for cell, sources in found.items()}


def written(value: Any) -> str:
    """As Python would take it, with reals to four figures, or whole if they have more before the point."""
    if isinstance(value, np.ndarray | np.generic):
        return written(value.tolist())
    if isinstance(value, list):
        return f"[{', '.join(map(written, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(written, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"
    return repr(value)
