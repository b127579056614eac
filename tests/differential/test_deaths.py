"""Kernels and references that end their process, or lose its device."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def run(source):
    Path("script.py").write_text("import os\nimport numpy as np\nimport opsem\nfrom opsem import ops\n" + source)
    return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)


def test_a_kernel_that_ends_the_process_leaves_its_case():
    done = run("opsem.check(ops.exp, lambda x: os._exit(9) if x.size > 100 else np.exp(x))")
    (folder,) = Path("opsem-failures").iterdir()
    assert done.returncode == 9 and json.loads((folder / "cases.json").read_text())["failure"]["kind"] == "crash"
    Path("kernel.py").write_text("def f(x):\n    raise ValueError(f'got it: {x.size > 100}')")
    replay = [sys.executable, "-m", "opsem.cli", "replay", folder, "kernel.py:f"]
    assert "got it: True" in subprocess.run(replay, capture_output=True, text=True).stdout


def test_a_kernel_that_passes_leaves_nothing():
    assert run("opsem.check(ops.exp, np.exp, effort='quick')").returncode == 0
    assert not Path("opsem-failures").exists()


LOSES_THE_DEVICE = """
import torch

def lost(*args, **options):
    raise RuntimeError("CUDA error: misaligned address")

def kernel(x):
    if x.shape[0] > 100:
        torch.full = torch.from_numpy = lost  # as on a GPU, nothing works afterwards
        lost()
    return x.exp() if x.shape[1] < 1000 else x

options = dict(library="torch", ranks=[2], effort="quick", raise_exception=False, max_failures=2, save=None)
print([failure.kind for failure in opsem.check(ops.exp, kernel, isolate={}, **options).failures])
"""


@pytest.mark.parametrize("isolate, kinds", [(True, ["crash", "wrong value"]), (False, ["crash"])])
@pytest.mark.slow
def test_a_lost_device_is_a_finding_and_a_new_worker_goes_on(isolate, kinds):
    pytest.importorskip("torch")
    done = run(LOSES_THE_DEVICE.format(isolate))
    assert done.stdout.strip() == str(kinds), done.stderr


@pytest.mark.slow
def test_a_reference_that_ends_its_process_on_an_empty_tensor_kills_nothing():
    pytest.importorskip("torch")
    done = run("""
import torch

def reference(x):
    if type(x.numel()) is int and not x.numel():
        os.abort()
    return x.sin()

print(opsem.check(opsem.from_torch(reference, torch.randn(4, 8)), torch.sin, library="torch", effort="quick").status)
""")
    assert done.stdout.strip() == "passed", done.stderr


@pytest.mark.slow
def test_a_triton_kernel_of_a_script_can_be_isolated():
    pytest.importorskip("torch")
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    done = run("""
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl

@triton.jit
def twice(value):
    return value + value

@triton.jit
def doubling(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, twice(tl.load(x + at, at < n)), at < n)

def kernel(x):
    y = torch.zeros_like(x)
    doubling[(1,)](x, y, x.numel(), 64)
    return y

op = opsem.from_torch(lambda x: 2 * x, torch.randn(8))
report = opsem.check(op, kernel, library="torch", isolate=True, layouts=["contiguous"], raise_exception=False)
print(report.failures[0].kind, report.failures[0].args[0].shape)
""")
    assert done.stdout.strip() == "wrong value (65,)", done.stderr


def test_a_reference_is_imported_in_the_worker_of_a_pool():
    pytest.importorskip("torch")
    done = run("""
import multiprocessing

def imported():
    import torch
    return opsem.from_torch(torch.sin, torch.randn(4)).name

if __name__ == "__main__":
    pool = multiprocessing.get_context("spawn").Pool(1)
    print(pool.apply(imported))
    pool.close()
    pool.join()
""")
    assert done.stdout.strip() == "sin", done.stderr
