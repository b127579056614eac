"""What a failure gives: the smallest case, its causes, a snippet and a saved file."""

import json
from pathlib import Path

import numpy as np
import pytest
from corpus import FAULTY
from corpus.entries import on_rows
from corpus.halves import clamped, coarse
from corpus.norms import rms_norm
from corpus.parts import remembering, tf32

import opsem
from opsem import ops
from opsem.differential import UsageError
from opsem.differential.judging import huge
from opsem.differential.saving import load


def failure_of(op, kernel, *args, **options):
    (failure,) = opsem.check(op, kernel, *args, raise_exception=False, **options).failures
    return failure


def drops_a_tail(w, x):
    columns = len(x) if len(x) <= 256 else len(x) // 256 * 256
    return w[:, :columns] @ x[:columns]


@pytest.mark.parametrize("seed", range(3))
def test_a_failure_shrinks_to_the_size_that_it_needs(seed):
    failure = failure_of(ops.mv, drops_a_tail, seed=seed)
    w, x = failure.args
    assert w.shape == (1, 257) and set(np.unique(w)) | set(np.unique(x)) <= {0, 1, 2}
    assert "first fails when w.shape[1] is 257" in str(failure) and "max_size=256" in str(failure)
    assert (failure.flaw.index, failure.flaw.expected - failure.flaw.actual) == ((0,), w[0, -1] * x[-1])


def test_a_nan_in_a_long_row_shrinks_to_one_nan():
    failure = failure_of(ops.max_axis, lambda x, a: (np.fmax if x.shape[a] >= 4096 else np.maximum).reduce(x, a))
    x, _ = failure.args
    assert x.shape == (4096,) and np.isnan(x).sum() == 1 and len(np.unique(x[~np.isnan(x)])) == 1


def needs(test):
    def kernel(x, axis):
        assert test(x, axis)
        return x.sum(axis)

    return kernel


@pytest.mark.parametrize(
    ("test", "narrowing"),
    [
        (lambda x, axis: x.flags.c_contiguous, 'layouts=["contiguous"]'),
        (lambda x, axis: x.size, "min_size=1"),
        (lambda x, axis: x.ndim == 2, "ranks=[2]"),
        (lambda x, axis: axis == -1, 'fixed={"axis": -1}'),
        (lambda x, axis: np.isfinite(x).all(), "finite=True"),
        (lambda x, axis: max(x.shape) <= 1000, "max_size=1000"),
        (lambda x, axis: x.shape[-1] % 16 == 0, "requires=lambda x: x.shape[-1] % 16 == 0"),
    ],
)
def test_a_domain_that_is_too_wide_says_what_narrows_it(test, narrowing):
    assert narrowing in str(failure_of(ops.sum_axis, needs(test)))
    assert opsem.check(ops.sum_axis, needs(test), effort="quick", **eval(f"dict({narrowing})")).ok


def test_tf32_is_suggested():
    assert 'precision="tf32"' in str(failure_of(ops.matmul, lambda a, b: tf32(a) @ tf32(b)))


def test_a_hidden_cast_is_called_one():
    failure = failure_of(ops.rms_norm, lambda x, w, eps: rms_norm()(x, coarse(w), eps), "float16", effort="quick")
    assert failure.message == "out is off as if a value on the way had been cast to bfloat16"


def test_the_arguments_of_a_failure_keep_their_layout():
    failure = failure_of(ops.tile, lambda x, reps: np.tile(x.ravel("K").reshape(x.shape), reps))
    assert failure.args[0].shape == (2, 2) and not failure.args[0].flags.c_contiguous


SAMPLE = [
    "reads as contiguous",
    "skips NaN when long",
    "drops empty pieces",
    "adds 0",
    "through float64",
    "adds into out",
]


@pytest.mark.parametrize("entry", [e for e in FAULTY if e.name in SAMPLE], ids=lambda e: f"{e.name}-{e.dtype}")
def test_the_snippet_reproduces_the_failure(entry):
    def mine(*args, **named):
        return entry.kernel(*args, **named)

    scope = {"mine": mine}
    exec(failure_of(entry.op, mine, entry.dtype, **entry.options).snippet, scope)
    assert repr(scope["actual"]) != repr(scope["expected"])


def test_the_same_seed_gives_the_same_run():
    def run(seed):
        seen = []
        opsem.check(ops.add, lambda x, y: seen.append((x.tobytes(), y.strides)) or x + y, effort="quick", seed=seed)
        return seen

    assert run(5) == run(5) != run(6)


def test_files_are_left_only_by_a_failure():
    opsem.check(ops.mv, np.matmul, effort="quick")
    assert not list(Path().iterdir())
    with pytest.raises(AssertionError, match="opsem replay opsem-failures"):
        opsem.check(ops.mv, drops_a_tail)
    (folder,) = Path("opsem-failures").iterdir()
    assert sorted(file.name for file in folder.iterdir()) == ["cases.json", "tensors.safetensors"]


def test_a_saved_case_comes_back_whole():
    failure = failure_of(ops.pad, lambda x, *rest: opsem.evaluate(ops.pad, x, *rest) * x.dtype.type(1.5), "bfloat16")
    (case,) = load(failure.saved).cases(ops.pad)
    assert repr(case.arguments) == repr(failure.case.arguments)


def test_a_folder_that_cannot_be_written_loses_no_finding():
    Path("taken").touch()
    assert "not saved" in str(failure_of(ops.mv, drops_a_tail, save="taken"))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade opsem"), ({"format": "x"}, "not a saved case"), ({"cases": [{}]}, "damaged")],
)
def test_a_damaged_index_is_named(change, message):
    index = failure_of(ops.mv, drops_a_tail).saved / "cases.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        load(index).cases(ops.mv)


def test_kept_state_is_a_failure_even_though_one_call_alone_is_right():
    assert failure_of(ops.mv, remembering()).kind == "wrong value"


def test_a_kernel_that_saturates_is_not_said_to_ignore_its_values():
    kernel, options = on_rows(clamped(50)), {"requires": lambda x: x >= 60, "finite": True}
    assert "same result for other values" not in str(failure_of(ops.softmax, kernel, effort="quick", **options))


def test_an_offset_that_wraps_at_32_bits_is_found_at_thorough_effort():
    if not huge.free_memory():
        pytest.skip("only Linux says how much memory is free")

    def wraps(x, rows):
        offsets = (rows[:, None] * x.shape[1] + np.arange(x.shape[1])).astype(np.int32)
        return x.reshape(-1)[offsets]

    failure = failure_of(ops.gather_rows, wraps, "int8", effort="thorough", ranks=[2], layouts=["contiguous"])
    assert failure.case.args[0].size > 2**31


@pytest.mark.usefixtures("unshrunk")
def test_a_wrong_result_does_not_hide_a_fault_of_another():
    def both_wrong(dy, x, y):
        dx, dz = opsem.evaluate(ops.mul_grad, dy, x, y)
        return dx + 1, dz * np.float32(1.01)

    report = opsem.check(ops.mul_grad, both_wrong, effort="quick", max_failures=2, save=None, raise_exception=False)
    assert [failure.flaw.result for failure in report.failures] == ["out[0]", "out[1]"]
