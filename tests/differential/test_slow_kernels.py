"""A slow kernel gets the telling cases first, and none that would use up its budget."""

import os
import subprocess
import sys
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
        return [case for batch in Schedule(space, settings, np.dtype("float32"), Random(0)) for case in batch.cases]


def test_the_first_calls_have_every_kind_of_size_and_value():
    first = [case.args[0] for case in cases_of(Settings(ranks=2, fixed={"axis": -1}, seconds=1))[:130]]
    assert all({0, 1, 37, 131, 1031} <= {x.shape[axis] for x in first} | {0} for axis in (0, 1))
    assert all(any(test(x).any() for x in first) for test in (np.isnan, np.isinf, lambda x: abs(x) > 1000))


def test_only_the_axis_that_costs_time_is_held_back():
    settings = Settings(ranks=2, fixed={"axis": -1}, seconds=10)
    pace, shapes = Pace(settings), []
    for case in cases_of(settings):
        if pace.allows(case.origin.frame, case.origin.sizes, is_needed=False):
            shapes.append(case.args[0].shape)
            pace.took(case, 0.001 + 0.003 * shapes[-1][0], 0)  # one program for each row
    rows, columns = np.max(shapes, 0)
    assert 128 < rows < 1200 and columns > 65536 and pace.skipped


def test_a_budget_that_ends_before_the_core_sizes_gives_no_pass():
    def first_32(x):
        return np.where(np.arange(x.shape[-1]) < 32, np.exp(x), 0)

    report = opsem.check(ops.exp, first_32, ranks=[2], seconds=1e-6, raise_exception=False)
    assert report.status == "undecided" and "seconds= ran out before every axis had been long" in str(report)


def test_compiling_is_not_charged_to_the_budget():
    settings = Settings(ranks=2, fixed={"axis": -1}, seconds=1)
    pace, case = Pace(settings), cases_of(settings)[0]
    for seconds in (100.0, 0.001):
        pace.began -= seconds
        pace.took(case, seconds, 0)
    assert pace.spent < 50


@pytest.mark.slow
def test_the_triton_example_in_tritons_interpreter():
    """In a process of its own, as Triton reads TRITON_INTERPRET when it is first imported."""
    pytest.importorskip("torch")
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    script = f"""
import runpy, opsem
example = runpy.run_path({str(Path(__file__).parents[2] / "examples" / "triton_softmax.py")!r})
options = dict(ranks=[2], fixed=dict(axis=-1), max_size=12, effort="quick", library="torch", save=None)
for name in "softmax", "faulty_softmax":
    report = opsem.check(opsem.ops.softmax, lambda x, axis: example[name](x), raise_exception=False, **options)
    print(report.status, *[failure.kind for failure in report.failures[:1]], *report.emulated)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout.splitlines() == ["passed", "failed wrong value"], done.stderr
