"""The tester's generator as a Hypothesis strategy."""

from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import reject, strategies

from opsem.differential.cases import built
from opsem.differential.dtypes import dtype_named
from opsem.differential.errors import UsageError
from opsem.differential.generating.fills import INDEX_STYLES
from opsem.differential.generating.frames import Recipe
from opsem.differential.generating.space import Space
from opsem.differential.settings import settings_from
from opsem.spec import Operator
from opsem.spec.nesting import recursing

_SIZES = (1, 2, 0, 3, 4, 5, 7, 8, 16, 17, 33)
"""Hypothesis shrinks each choice toward the first."""


class Arguments(tuple[Any, ...]):
    """A kernel's positional arguments. Those that it takes by keyword are in `options`."""

    options: dict[str, Any]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self)


@recursing
def cases(op: Operator, dtypes: Any = ("float32",), **narrowing: Any) -> strategies.SearchStrategy[Arguments]:
    """Valid arguments for an operator, as NumPy values. It takes the options of `check` that narrow the domain."""
    if not isinstance(op, Operator):
        raise UsageError(f"cases takes an operator or a gradient, such as ops.tile, not {op!r:.60}")
    settings = settings_from({"dtypes": dtypes, **narrowing})
    spaces = [Space(op, domain, settings.seed, 40, 5) for domain in settings.domains(op)]
    for name in settings.dtypes:
        spaces[0].require_dtype(name)

    @strategies.composite
    @recursing
    def arguments(draw: strategies.DrawFn) -> Arguments:
        random = draw(strategies.randoms())
        space, dtype = random.choice(spaces), dtype_named(random.choice(settings.dtypes))
        frame = random.choice(space.frames)
        fills = sorted(space.fills(dtype, settings.finite), key=lambda fill: fill != "counting")
        sizes = space.sized(frame, {}, _SIZES, 2000, dtype, random)
        style, index_dtype = random.choice([*INDEX_STYLES]), dtype_named(random.choice(settings.index_dtypes))
        recipe = Recipe(dtype, random.choice(fills), random.getrandbits(16), random.randrange(4), style, index_dtype)
        with np.errstate(all="ignore"):
            case = None if sizes is None else built(op, frame, sizes, recipe)
        if case is None:
            reject()
        case = replace(case, layouts={name: random.choice(settings.layouts) for name, _ in case.tensors()}).laid_out()
        drawn = Arguments(case.args)
        drawn.options = case.options
        return drawn

    return arguments()
