"""The command line, the worker process and the pytest plugin, as users run them."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import own_operators as own
import pytest
from click.testing import CliRunner

import opsem
from opsem import ops
from opsem.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "faulty_kernels.py"
KERNELS = """
import ctypes, os, time
import numpy as np
print("noise on import")

def right(x, reps):
    print("noise in a call") if x.size == 7 else None
    return np.tile(x, reps)

def crashes(x, reps):
    if not x.size:
        ctypes.string_at(0)
    return np.tile(x, reps) + (x.ndim == 3)

def hangs(x, reps):
    while x.ndim == 0:
        open("worker", "w").write(str(os.getpid()))
        time.sleep(60)
    return np.tile(x, reps)

def raises(x, reps):
    raise ValueError("<b>\\x00 & more")

seen = {}
def remembers(w, x):
    return seen.setdefault(w.shape, w.copy()) @ x
"""


@pytest.fixture(autouse=True)
def kernels(in_an_empty_folder, monkeypatch):
    Path("kernels_under_test.py").write_text(KERNELS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "kernels_under_test", raising=False)


def run(*words):
    return CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)


def test_the_example_is_caught_saved_and_replayed():
    result = run("check", "tile", f"{EXAMPLES}:faulty_tile", "--effort", "quick")
    assert result.exit_code == 1 and "passes when x is contiguous" in result.stdout
    (folder,) = Path("opsem-failures").iterdir()
    assert run("replay", folder).exit_code == 1
    assert run("replay", folder, "kernels_under_test:right").exit_code == 0


@pytest.mark.parametrize("name", ["softmax", "mv", "gather_rows_grad"])
def test_the_other_examples_are_caught(name):
    assert run("check", name, f"{EXAMPLES}:faulty_{name}", "--max-failures", 1).exit_code == 1


def test_kept_state_replays_in_a_fresh_process():
    assert run("check", "mv", "kernels_under_test.py:remembers", "--max-failures", 1).exit_code == 1
    assert run("replay", *Path("opsem-failures").iterdir()).exit_code == 1


def test_json_is_all_that_is_printed():
    command = [sys.executable, "-m", "opsem.cli", "check", "tile", "kernels_under_test:right", "--json"]
    options = ["--effort", "quick", "--dtype", "int8,bool", "--shape", "7", "--rank", "1,2"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    covered = [check["covered"] for check in json.loads(done.stdout)["checks"]]
    assert done.returncode == 0
    assert [(each["dtypes"], each["ranks"]) for each in covered] == [(["int8"], [1, 2]), (["bool"], [1, 2])]
    assert "noise in a call" in done.stderr


@pytest.mark.parametrize("kernel", [["numpy:sin"], ["--library", "numpy"]])
def test_every_dtype_means_those_that_the_operator_takes(kernel):
    result = run("check", "sin", *kernel, "--dtype", "all", "--effort", "quick", "--max-size", 1, "--json")
    dtypes = {check["covered"]["dtypes"][0] for check in json.loads(result.stdout)["checks"]}
    assert dtypes == {"float64", "float32", "float16", "bfloat16"}


def test_junit_holds_any_message():
    result = run("check", "tile", "kernels_under_test.py:raises", "--effort", "quick", "--junit", "out/report.xml")
    (failure,) = ElementTree.parse("out/report.xml").iter("failure")
    assert result.exit_code == 1 and "<b>\ufffd & more" in failure.get("message")


def test_a_crash_is_a_finding_and_the_run_goes_on():
    result = run("check", "tile", "kernels_under_test.py:crashes", "--json", "--effort", "quick", "--finite")
    failures = {failure["kind"]: failure for failure in json.loads(result.stdout)["checks"][0]["failures"]}
    assert "SIGSEGV" in failures["crash"]["message"] and "x = []" in failures["crash"]["arguments"][0]
    assert "wrong value" in failures


@pytest.mark.usefixtures("unshrunk")
def test_a_hang_is_a_finding():
    limit = 2

    def closure(x, reps):
        time.sleep(60 * (x.ndim == limit))
        return np.tile(x, reps)

    report = opsem.check(ops.tile, closure, isolate=True, timeout=0.3, effort="quick", raise_exception=False)
    assert report.failures[0].kind == "hang" and report.failures[0].args[0].ndim == limit


def test_isolation_changes_nothing_else():
    op = own.relu.gradient
    inside, outside = (
        opsem.check(op, lambda *args: opsem.evaluate(op, *args), effort="quick", isolate=i) for i in (False, True)
    )
    assert (inside.cases, inside.entries) == (outside.cases, outside.entries)


def test_ctrl_c_prints_what_was_found_and_leaves_no_process():
    command = [sys.executable, "-m", "opsem.cli", "check", "tile", "kernels_under_test.py:hangs"]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a shell ignores it in background jobs
    )
    while process.poll() is None and not (Path("worker").exists() and Path("worker").read_text()):
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    assert "interrupted" in process.communicate(timeout=20)[0] and process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("worker").read_text()), 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check"], "name an operator and a kernel"),
        (["check", "tiel", "kernels_under_test:right"], "did you mean tile"),
        (["check", "tile", "kernels_under_test:rihgt"], "did you mean right"),
        (["check", "tile", "kernels_under_test:seen"], "is a dict, not a function"),
        (["check", "concat", "kernels_under_test:right"], "cannot be called as a kernel of concat(x, y, axis)"),
        (["check", "--library", "numpy", "softmax"], "numpy has no kernel for softmax"),
        (["check", "tile", "kernels_under_test:right", "--shape", "2y3"], "as in 2x3"),
        (["check", "softmax", "kernels_under_test:right", "--dtype", "float32,int8"], "takes floats, not int8"),
        (["replay", "nowhere"], "cannot be read"),
        (["replay", "kernels_under_test.py"], "is not JSON"),
    ],
)
def test_a_wrong_call_exits_with_2(words, message):
    result = run(*words)
    assert result.exit_code == 2 and message in result.stderr


TABLE = """
import numpy as np
from opsem import ops
from opsem.pytest_plugin import kernel_tests

test_kernels = kernel_tests(
    {ops.tile: np.tile, "div": np.divide, "sum_axis": np.sum, ops.mv: (np.matmul, {"dtypes": ["float64"]})},
    dtypes=["float32", "int32"],
    known_failures={("sum_axis", "int32"): "promotes", ops.div: "was mended"},
)
"""


def test_the_plugin_makes_tests_of_a_table():
    Path("test_table.py").write_text(TABLE)
    options = ["-p", "opsem.pytest_plugin", "--opsem-effort", "quick", "--opsem-seed", "7", "-n", "2", "-rP"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True)
    assert "1 failed, 4 passed, 1 xfailed" in done.stdout and "[XPASS(strict)] was mended" in done.stdout
    assert "seed 7" in done.stdout and not Path("opsem-failures").exists()
