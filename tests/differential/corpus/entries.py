"""The two lists, and wrappers that make a kernel out of a few lines."""

import sys
from typing import Any, NamedTuple

import numpy as np


class Entry(NamedTuple):
    name: str
    op: Any
    dtype: str
    kernel: Any
    options: dict
    family: str


FAULTY, CORRECT = [], []
FLOATS, HALVES = "float32 float64 float16 bfloat16", "float16 bfloat16"


def _family():
    """The file that is adding an entry."""
    return sys._getframe(3).f_globals["__name__"].rpartition(".")[2]


def faulty(name, op, dtypes, kernel, **options):
    FAULTY.extend(Entry(name, op, dtype, kernel, options, _family()) for dtype in dtypes.split())


def correct(name, op, dtypes, kernel, **options):
    CORRECT.extend(Entry(name, op, dtype, kernel, options, _family()) for dtype in dtypes.split())


def widened(kernel):
    """Computes in at least float32, and rounds once."""

    def wide(value):
        is_half = isinstance(value, np.ndarray) and value.dtype.name in HALVES
        return value.astype(np.float32) if is_half else value

    def run(*args, **options):
        result, dtype = kernel(*map(wide, args), **options), args[0].dtype
        return (
            tuple(np.asarray(r).astype(dtype) for r in result)
            if type(result) is tuple
            else np.asarray(result).astype(dtype)
        )

    return run


def on_rows(kernel, keeps_axis=True):
    """From a kernel on the last axis."""

    def run(x, axis):
        result = kernel(np.moveaxis(x, axis, -1))
        return np.moveaxis(result, -1, axis) if keeps_axis else result

    return widened(run)


def reduced(kernel):
    return on_rows(kernel, keeps_axis=False)
