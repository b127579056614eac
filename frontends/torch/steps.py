"""Integers that rise from 0 and that no axis bounds. Their differences are what can vary freely."""

import re
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from opsem.differential.probing.integers import NAMES_TOTALS
from opsem.differential.probing.sequences import DIFFERENCES
from opsem.differential.probing.surveys import Survey

_NAMES_IDS = re.compile(r"(seg|segment|seq|sequence|doc|document)_?id")

SUMMED: dict[str, Callable[[Any], Any]] = {
    "offsets": lambda x: torch.tensor([0, *accumulate(x.tolist())], dtype=x.dtype, device=x.device),
    "ids": lambda x: torch.tensor(np.cumsum(x.tolist(), -1), dtype=x.dtype, device=x.device).reshape(x.shape),
}
"""For each kind, the tensor that has these steps. Python adds them up, so that it is no work of the reference's."""


def steps_of(name: str, x: Any) -> tuple[str, torch.Tensor] | None:
    """Their kind and their differences, if they are offsets, or the ids of segments along the last axis."""
    is_integers = isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64) and not x.is_meta
    if not (is_integers and x.ndim and x.shape[-1] > 1) or x[..., 0].any() or not x.any() or (x.diff() < 0).any():
        return None
    if _NAMES_IDS.search(name):
        return ("ids", x.diff(prepend=x[..., :1])) if x.diff().unique().tolist() == [0, 1] else None
    return ("offsets", x.diff()) if x.ndim == 1 and (NAMES_TOTALS.search(name) or "offs" in name) else None


def is_unbounded(survey: Survey, name: str) -> bool:
    found = survey.prober.structures.get(name)
    return found.kind == "integers" if found else name in survey.description.kept


def are_steps_meant(survey: Survey, names: Collection[str]) -> bool:
    """`survey` is of the steps. What is only named as offsets may be positions, unless its steps are lengths."""
    if survey.description.kept:
        return False
    doubtful = [name for name in names if not (NAMES_TOTALS.search(name) or _NAMES_IDS.search(name))]
    found = [survey.description.structures.get(name + DIFFERENCES) for name in doubtful]
    return all(each and each.kind == "lengths" for each in found)
