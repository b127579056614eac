"""A slow kernel gets the telling cases first, and none that would use up its budget."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from random import Random

import numpy as np
import pytest

import opsem
from opsem import ops
from opsem.differential.generating.schedule import Schedule
from opsem.differential.generating.space import Space
from opsem.differential.running.pacing import Pace
from opsem.differential.settings import Settings


def cases_of(settings):
    space = Space(ops.softmax, settings.domains(ops.softmax)[0], 0, 26, 6)
    with np.errstate(all="ignore"):
        return [case for cases in Schedule(space, settings, np.dtype("float32"), Random(0)) for case in cases]


def test_the_first_calls_have_every_kind_of_size_and_value():
    first = [case.args[0] for case in cases_of(Settings(ranks=2, fixed={"axis": -1}, seconds=1))[:130]]
    assert all({0, 1, 37, 131, 1031} <= {x.shape[axis] for x in first} | {0} for axis in (0, 1))
    assert all(any(test(x).any() for x in first) for test in (np.isnan, np.isinf, lambda x: abs(x) > 1000))


def test_only_the_axis_that_costs_time_is_held_back():
    settings = Settings(ranks=2, fixed={"axis": -1}, seconds=10)
    pace, shapes = Pace(settings), []
    for case in filter(pace.allows, cases_of(settings)):
        shapes.append(case.args[0].shape)
        pace.took(case, 0.001 + 0.003 * shapes[-1][0])  # one program for each row
    rows, columns = np.max(shapes, 0)
    assert 128 < rows < 1200 and columns > 65536 and pace.skipped


def test_the_triton_example(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # the example may set it, and this undoes that afterwards
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "triton_softmax.py"))
    where = {"library": "torch", "device": example["DEVICE"], "raise_exception": False}
    for op, name, options, kind in (
        (ops.softmax, "softmax", example["ROWS"], "wrong value"),
        (ops.identity, "copy", example["BUFFERS"], "stray write"),
    ):
        assert opsem.check(op, example[name], seconds=1, **options, **where).ok
        assert opsem.check(op, example[f"faulty_{name}"], **options, **where).failures[0].kind == kind
