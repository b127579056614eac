"""What a compiled kernel promises beside its values: errors, memory, threads and the cache."""

import ctypes
import mmap
import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import opsem
from opsem import SpecError, evaluate, ops
from opsem.cli import main
from opsem.spec import Indices, Tensor, operator, tensor

pytest.importorskip("numba")

from opsem import compiling
from opsem.compiler.cpu import calling, jit, segments, threads

rng = np.random.default_rng(0)


def same_error(op, *args):
    with pytest.raises(SpecError) as expected:
        evaluate(op, *args)
    with pytest.raises(SpecError) as found:
        opsem.compile(op)(*args)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint64"])
def test_data_is_checked_on_a_warm_call(dtype):
    x, rows = rng.standard_normal((5, 3)), np.array([4, 0, 2], dtype)
    assert_array_equal(opsem.compile(ops.gather_rows)(x, rows), x[rows])
    for bad in (5, np.iinfo(dtype).max, np.iinfo(dtype).min or 2**63):
        rows[1] = bad
        same_error(ops.gather_rows, x, rows)


def test_bad_arguments_give_the_errors_of_evaluate():
    same_error(ops.add, np.ones(2), np.ones(3))
    same_error(ops.add, np.ones(2), np.ones(2, "float32"))
    same_error(ops.sum_axis, np.ones(2), True)
    same_error(ops.tile, np.ones(2), (2**62,))
    same_error(ops.tile, np.ones(2))
    with pytest.raises(SpecError, match="takes an operator"):
        opsem.compile(np.tile)


def test_lengths_that_only_add_up_by_wrapping_are_refused():
    x = np.arange(3.0)
    assert [len(part) for part in opsem.compile(ops.split)(x, np.array([1, 0, 2]), 0)] == [1, 0, 2]
    assert [len(part) for part in opsem.compile(ops.split)(x, np.array([0, 2, 1]), 0)] == [0, 2, 1]
    same_error(ops.split, x, np.array([2**63 - 1, 2**63 - 1, 5]), 0)


@operator
def unchecked(x: Tensor, at: Indices) -> Tensor:
    return tensor(at.shape, lambda i: x[at[i] * at[i] % 1000])


def test_reads_that_are_not_proved_are_checked():
    kernel, x = opsem.compile(unchecked), np.arange(10.0)
    assert kernel(x, np.array([1, 3])).tolist() == [1, 9]
    same_error(unchecked, x, np.array([1, 4]))
    huge = np.array([10**12 + 2, 3])
    assert kernel(x, huge).tolist() == [4, 9]
    assert "64-bit" in kernel.why_not(x, huge)


def test_any_argument_of_evaluate_is_taken():
    add = opsem.compile(ops.add)
    assert add([1, 2], y=np.float32(3)).tolist() == [4, 5]
    assert add(np.ones(2, ">f4"), np.ones(2, ">f4")).tolist() == [2, 2]
    a, b = np.ones(2), np.arange(2.0)
    assert [opsem.compile(ops.sub)(y=a, x=b).tolist() for _ in range(2)] == [[-1, 0]] * 2
    assert opsem.compile(ops.tile)(np.array([None, "a"]), (2,)).tolist() == [None, "a"] * 2
    assert pickle.loads(pickle.dumps(add)) is add


def test_out():
    add, x, y = opsem.compile(ops.add), rng.standard_normal((40, 40)), rng.standard_normal(40)
    for out in (np.empty((40, 40)), np.empty((40, 40)), np.empty((40, 80))[:, ::2]):
        assert add(x, y, out=out) is out
        assert_array_equal(out, x + y)
    expected = x.T + y
    assert_array_equal(add(x.T, y, out=x), expected)
    with pytest.raises(SpecError, match=r"out must be .* float64 with shape \(40, 40\)"):
        add(x, y, out=np.empty((40, 40), "float32"))
    out, rows = np.zeros((200_000, 2)), np.zeros(200_000, int)
    opsem.compile(ops.gather_rows)(np.zeros((1, 2)), rows, out=out)
    rows[-1] = 1
    with pytest.raises(SpecError):
        opsem.compile(ops.gather_rows)(np.ones((1, 2)), rows, out=out)
    assert not out.any()


@pytest.mark.parametrize("small", [0, segments.SMALL])
def test_no_access_leaves_an_array(small, monkeypatch):
    """Each array ends or begins at a page that cannot be touched."""
    monkeypatch.setattr(calling, "CPU", calling.CPU._replace(small=small))
    copy, total, product = (calling.Caller(op).call for op in (ops.identity, ops.sum_axis, ops.matmul))
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 4 * page), np.uint8)
    for start in (0, 3 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    cells = memory[page : 3 * page].view("float32")
    cells[:] = rng.integers(9, size=cells.size)
    for m, n in (7, 3), (19, 37):
        for block in (cells[: m * n].reshape(m, n), cells[-m * n :].reshape(m, n)):
            for x in (block, block.T, block[::-1, ::-1], block[:, ::2]):
                assert_array_equal(copy(x), x)
                assert_array_equal(total(x, 0), x.sum(0))
                assert_array_equal(total(x, 1), x.sum(1))
                assert_array_equal(product(x.T[:50], x), x.T[:50] @ x)
            copy(np.ones((m, n), "float32"), out=block)


def test_results_do_not_depend_on_threads_or_callers(monkeypatch):
    monkeypatch.setattr(threads, "count", 1)  # which puts it back afterwards
    x = rng.standard_normal((900, 700)).astype("float32")
    calls = [
        (ops.sum_axis, x, 0),
        (ops.frob, x, x),
        (ops.softmax, x, 0),
        (ops.matmul, x[:20], x.T),
        (ops.gather_rows_grad, x, x, np.arange(900) % 7),
    ]

    def results(_=None):
        return [opsem.compile(op)(*args).tobytes() for op, *args in calls]

    expected = results()
    for count in (5, 2):
        compiling.set_threads(count)
        assert not any(opsem.compile(op).why_not(*args) for op, *args in calls)
        with ThreadPoolExecutor(3) as pool:
            assert all(found == expected for found in pool.map(results, range(9)))


def test_a_small_call_with_a_new_size_compiles_nothing(monkeypatch):
    kernels = opsem.compile(ops.div_grad), opsem.compile(ops.softmax)
    for shape in (4, 5), (1, 1), (0, 3), (7000, 3), (30, 301):
        x = np.ones(shape[::-1], "float32").T
        for y in (x, x[:, :1], np.ones((1, 2 * shape[1]), "float32")[:, ::2]):
            assert kernels[0](x, x, y)[1].shape == y.shape
            assert kernels[1](y, 1).shape == y.shape
            monkeypatch.setattr(jit, "compiled", None)


def run_alone(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_cache_serves_a_later_process_and_survives_damage(tmp_path):
    script = """
        import os, numpy as np, opsem
        from numba.core import event
        x = np.ones((300_000, 1))
        kernel = opsem.compile(opsem.ops.identity)
        with event.install_recorder("numba:compile") as recorder:
            assert kernel(x).sum() == len(x)
        if not (child := os.fork()):
            os._exit(int(kernel(x).sum() != len(x)))
        assert os.waitpid(child, 0)[1] == 0
        print(*["compiled"] * bool(recorder.buffer))
    """
    settings = {"OPSEM_CACHE_DIR": str(tmp_path), "OPSEM_NUM_THREADS": "2"}
    assert run_alone(script, **settings) == ["compiled"]
    assert run_alone(script, **settings) == []
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:-9])
    assert run_alone(script, **settings) == ["compiled"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it names an x86 processor")
def test_a_processor_without_wide_vectors():
    script = """
        import numpy as np, opsem
        x = np.random.default_rng(0).standard_normal((500, 70)).astype("float32")
        assert np.allclose(opsem.compile(opsem.ops.softmax)(x, 1), opsem.evaluate(opsem.ops.softmax, x, 1))
        assert np.allclose(opsem.compile(opsem.ops.matmul)(x, x.T), x @ x.T, atol=1e-4)
    """
    run_alone(script, NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="")


def test_the_tester_passes_them():
    result = CliRunner().invoke(main, ["check", "--library", "opsem", "tile", "--effort", "quick", "--rank", "1,2"])
    assert result.exit_code == 0, result.output
    assert "opsem as tile: passed" in result.output
