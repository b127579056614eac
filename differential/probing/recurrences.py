"""Which axis a reference takes for time, and the values within which its state does not explode."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from opsem.differential.dtypes import Array, is_float
from opsem.differential.probing.probes import SMALL, Axis, Point, Prober

type Range = tuple[float | None, float | None]
DECAY: Range = (None, 0.0)
"""That of the logarithm of a decay."""

_INSIDE, _OUTSIDE = 0.5, 4.0
"""The magnitudes of a decay or a gate that are compared."""
_COMPOUNDED = 8
"""A polynomial's growth hardly depends on the sizes. One that is so much greater on an axis twice as long compounds."""
_EXPLODED = 1e12
"""So does one that is this great already, and might overflow on a longer axis."""


def time_axes(prober: Prober, loops: Iterable[Collection[Axis]]) -> dict[str, int]:
    """For each float tensor that has time, that axis, counted from the end. `loops` has the axes that Python goes over.

    A step in time reaches all that its neighbour does, and more. An item of a batch reaches only its own results.
    """
    for members in loops:
        floats = [each for each in members if each.name in prober.tensors and is_float(prober.tensors[each.name].dtype)]
        axes = {name: position - prober.tensors[name].ndim for name, position in floats if position is not None}
        length = max([prober.values[name].shape[axis] for name, axis in axes.items()], default=0)
        for step in {0, length - 2} if length > 1 else ():
            less, more = sorted([_reached(prober, axes, step), _reached(prober, axes, step + 1)], key=np.sum)
            if less.shape == more.shape and 0 < less.sum() < more.sum() and more[less].all():
                return axes
    return {}


def _reached(prober: Prober, axes: Mapping[str, int], step: int) -> Array:
    """Which elements of the results depend on this step."""
    changes = {name: prober.values[name].astype(np.float64) for name in axes}
    for name, axis in axes.items():
        np.moveaxis(changes[name], axis, 0)[step] = np.nan
    results = prober.changed(prober.base, changes).results or [np.zeros(0)]
    return np.concatenate([np.isnan(x).ravel() for x in results])


def stable_ranges(prober: Prober, longer: Collection[Point]) -> dict[str, Range]:
    """Logarithms of decays stay negative, and the step sizes and gates beside them in their ranges.

    Nobody makes an example negative throughout by chance. One that is only positive may well come from `torch.rand`.
    """
    samples = {name: x.flat[:SMALL] for name, x in prober.tensors.items() if is_float(x.dtype) and x.size}
    negative = [name for name, x in samples.items() if x.max() <= 0 and x.min() < 0]

    def peak(point: Point, values: Mapping[str, float]) -> float:
        values = {**dict.fromkeys(negative, -_INSIDE), **values}
        run = prober.changed(point, {name: np.full(prober.shape(name, point), x) for name, x in values.items()})
        return max([float(np.abs(np.nan_to_num(x)).max(initial=0)) for x in run.results or ()], default=0)

    def explodes(name: str, outside: float) -> bool:
        def growth(point: Point) -> float:
            calm = peak(point, {} if name in negative else {name: _INSIDE})
            return calm and peak(point, {name: outside}) / calm

        first = growth(prober.base)
        return first > _EXPLODED or (first > 1 and any(growth(point) > _COMPOUNDED * first for point in longer))

    found = {name: DECAY for name in negative if explodes(name, _OUTSIDE)}
    for name, x in samples.items() if found else ():
        if x.min() >= 0 and explodes(name, -_OUTSIDE):
            found[name] = 0.0, 1.0 if x.max() <= 1 and explodes(name, _OUTSIDE) else None
    return found
