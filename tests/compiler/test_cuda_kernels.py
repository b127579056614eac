"""Numba chooses between a GPU and its simulator when it is imported, so each test here starts a process."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("numba_cuda") is None, reason="numba-cuda is not installed")
HERE = Path(__file__).parent
CHECKS = ["-m", "pytest", "-q", "-x", HERE / "cuda_checks.py"]


def python(*arguments, is_simulated=False, **variables):
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": str(int(is_simulated)), **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_kernels_pass_on_the_simulator_and_compile_to_ptx(tmp_path):
    done = python(*CHECKS, is_simulated=True, KERNELS_FILE=str(tmp_path / "kernels"))
    assert done.returncode == 0, done.stdout[-5000:]
    done = python(HERE / "cuda_ptx.py", tmp_path / "kernels")
    assert done.returncode == 0 and int(done.stdout) > 50, done.stderr[-5000:]


def test_a_missing_device_is_one_line():
    done = python("-m", "opsem.cli", "check", "--library", "opsem", "--device", "cuda:99", "tile")
    assert done.returncode == 2 and "has no GPU 'cuda:99'" in done.stderr and "Traceback" not in done.stderr


def test_the_kernels_pass_on_a_gpu(tmp_path):
    if python("-c", "from numba import cuda; assert cuda.is_available()").returncode:
        pytest.skip("there is no GPU")
    done = python(*CHECKS)
    assert done.returncode == 0, done.stdout[-5000:]
    options = ["--library", "opsem", "--device", "cuda", "--effort", "quick", "--seconds", "3", "--save", tmp_path]
    done = python("-m", "opsem.cli", "check", *options)
    assert done.returncode == 0, done.stdout[-5000:]
