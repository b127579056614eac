"""What must hold on a GPU and on Numba's simulator alike. test_cuda_kernels.py runs this in a process for each."""

import os
import pickle
from collections.abc import Callable
from contextlib import closing

import numpy as np
import pytest
from numba import cuda

import opsem
from opsem import ops
from opsem.checking import library_checks
from opsem.compiler.cuda import calling, jit, kernels, segments
from opsem.compiler.cuda.round_trip import ThroughDevice
from opsem.compiler.nests import Segment
from opsem.differential.running.isolation import Runner
from opsem.spec import Indices, Int, Tensor, cast, operator, recurse, require, rounded, sum_over, tensor

RNG = np.random.default_rng(0)


def real(*shape, dtype="float32"):
    return (
        (RNG.standard_normal(shape) * (60 if "int" in dtype else 1))
        .astype(int if "int" in dtype else float)
        .astype(dtype)
    )


def below(limit, *shape):
    return RNG.integers(limit, size=shape)


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


def on_device(op, *args, **options):
    """It fails if the call is left to evaluate."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calling, "Call", lambda *_, **__: pytest.fail(f"{op.name} was run on the host"))
        return ThroughDevice(opsem.compile(op), "cuda")(*args, **options)


def assert_agree(found, expected):
    assert type(found) is type(expected)
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if tolerance := {"float64": 1e-11, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}.get(ours.dtype.name):
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


@pytest.fixture(autouse=True, scope="module")
def _list_the_kernels():
    """For the test that compiles them to PTX."""
    made, maker = {}, kernels.kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "kernel", lambda *key: made.setdefault(key, maker(*key)))
        yield
    if path := os.environ.get("KERNELS_FILE"):
        with open(path, "wb") as file:
            pickle.dump(list(made), file)


@operator
def horner(x: Tensor) -> Tensor:
    m, n = x.dims(2)
    return tensor([m], lambda i: recurse(n, 0.0, lambda k, total: rounded(rounded(total * x[i[0], 0]) + x[i[0], k])))


@operator
def whole_parts(x: Tensor) -> Indices:
    return tensor(x.shape, lambda i: cast(x[i], "int32") // 3 % 5)


@operator
def look_up(x: Tensor, at: Indices) -> Tensor:
    return tensor(at.shape, lambda i: x[at[i]])


@operator
def total(counts: Indices) -> Indices:
    return sum_over(counts.shape, lambda i: counts[i])


@operator
def decayed(x: Tensor) -> Tensor:
    return tensor(x.dims(2), lambda i: recurse(i[1] + 1, 1.0, lambda k, state: state / 2 + x[i[0], k]))


@operator
def picked(x: Tensor, place: Callable[[Int], Int]) -> Tensor:
    return tensor([2], lambda i: x[place(i[0])])


@operator
def bits_mixed(x: Indices, y: Indices) -> Indices:
    require(x.shape == y.shape)
    return tensor(x.shape, lambda i: (x[i] & y[i]) + 3 * (x[i] ^ ~y[i]) + (x[i] >> 2 | y[i] << (x[i] & 3)))


KEYS = below(1000, 300) - 500
CASES = [
    (ops.div_grad, real(3, 40), real(3, 40)[::-1], real(40)),
    (ops.gelu_grad, real(9, dtype="bfloat16"), real(9, dtype="bfloat16")),
    (ops.mul, real(5, 4, dtype="int8").T, real(5, dtype="int8")),
    (ops.where, real(6) > 0, real(6, dtype="float16"), real(1, dtype="float16")),
    (ops.tile, np.array([["a", "bcd"], ["", "e"]]), (2, 3)),
    (ops.pad, real(3, 4), (1, 0), (0, 2), (1, 2), -1.5),
    (ops.reshape, real(4, 6).T, (3, 8)),
    (ops.dot, real(900), real(900)),
    (ops.sum_axis, real(3, 2, 150).transpose(2, 0, 1), 0),
    (ops.sum_to, real(9, 2, 8, 7)[:, :, :7, :6], (2, 1, 1)),
    (ops.softmax_grad, real(3, 2, 9).T, real(9, 2, 3), 1),
    (ops.sum_to, real(9, 2, 3, 17)[:, :, ::2], (2, 1, 1)),
    (ops.sum_axis, real(0, 3), 0),
    (ops.max_axis, real(40, 3, dtype="uint64"), 0),
    (ops.argmax, np.float32([[1, np.nan, 3], [2, 5, 5]]), 1),
    (ops.cumsum, real(300, 2, dtype="float64"), 0),
    (ops.cumsum_grad, real(2, 37), real(2, 37), 1),
    (ops.tree_sum, real(37, dtype="float16")),
    (ops.layer_norm_grad, real(3, 20), real(3, 20), real(20), real(20), 1e-5),
    (ops.cross_entropy, real(4, 5), below(5, 4).astype("int32")),
    (ops.attention, real(2, 3, 4), real(2, 5, 4), real(2, 5, 2), True),
    (ops.conv2d_grad, real(1, 2, 2, 3), real(1, 2, 4, 3), real(2, 2, 3, 3), (2, 1), (1, 1)),
    (ops.max_pool2d_grad, real(1, 2, 2, 2), real(1, 2, 5, 5), (3, 3), (2, 2)),
    (ops.gather_rows_grad, real(70, 3), real(4, 3), below(4, 70)),
    (ops.strided_slice_grad, real(2, 3), real(5, 9), (1, 0), (5, 8), (2, 3)),
    (ops.scatter_add, real(3, 30), below(30, 3, 50), real(3, 50), 1),
    (ops.split, real(7, 2), np.array([3, 0, 4]), 0),
    (ops.split_equal, real(3), 3, 0),
    (ops.partition, KEYS[::-1], real(300), 70),
    (ops.lengths_partition, np.array([2, 0, 7]), KEYS[:9], real(9, 2), 3),
    (ops.gather_by_key, KEYS[:20], opsem.evaluate(ops.partition, KEYS[:20], real(20), 3)),
    (ops.segment_one_hot, np.array([2, 0, 3]), below(4, 5), 4),
    (ops.padded_segment_one_hot, below(3, 4), np.array([0, 0, 2, 2]), 3),
    (ops.batch_bucket_one_hot, real(5, 2), np.array([25, 2]), np.sort(real(27))),
    (ops.quantize_float8, real(2, 9), 4),
    (bits_mixed, KEYS[:9] << 20, KEYS[9:18]),
    (ops.weighted_one_hot, below(5, 4), real(4), 5),
    (horner, real(3, 20)),
    (decayed, real(2, 20)),
    (picked, real(5), lambda k: 4 - 3 * k),
    (whole_parts, np.float32([-7.9, 0.5, 1e9, np.nan])),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_each_kind_of_step_agrees_with_the_reference(case):
    expected = opsem.evaluate(*case)
    assert_agree(first := on_device(*case), expected)
    again = on_device(*case)  # by the first call's plan
    assert [each.tobytes() for each in leaves(again)] == [each.tobytes() for each in leaves(first)]


@pytest.fixture
def launched(monkeypatch):
    """The threads of each launch that is planned for a real GPU. None is run."""
    found = []

    for name, size in {"BUSY": 1 << 19, "WARP": 32, "LEAST_TERMS": 16}.items():
        monkeypatch.setattr(segments, name, size)
    monkeypatch.setattr(jit.Kernel, "launch", lambda kernel, blocks, stream, words, memories: found.append(words[0]))

    def launches(op, *args):
        found.clear()
        Segment.plan.cache_clear()
        caller = calling.Caller(op)
        ThroughDevice(lambda *args: caller.call(args, {}, None), "cuda")(*args)
        return found

    return launches


def test_a_long_fold_or_scan_is_shared_among_many_threads(launched):
    x = np.zeros(1 << 21, "float32")
    assert launched(ops.sum_axis, x, 0) == [1 << 17, 1 << 13, 1 << 9, 1 << 5, 2, 1]
    assert launched(ops.cumsum, x, 0)[:2] == [1 << 17, 1 << 13]
    assert launched(ops.sum_axis, x.reshape(4, -1), 0) == [1 << 19]


def test_a_scatter_whose_points_cannot_meet_is_not_sorted(launched):
    assert len(launched(ops.strided_slice_grad, real(2, 3), real(5, 9), (1, 0), (5, 8), (2, 3))) == 2


@operator
def less_other_rows(x: Tensor) -> Tensor:
    """Row i needs the total of row n - 1 - i, and that of column i."""
    n, m = x.dims(2)
    require(n == m, "square")
    totals = ops.sum_axis(x, 1)
    return tensor([n, n], lambda i: x[i] * totals[i[0]] - totals[n - 1 - i[0]] + totals[i[1]])


def test_rows_may_need_each_other():
    x = real(9, 9)
    assert_agree(on_device(less_other_rows, x), opsem.evaluate(less_other_rows, x))


def test_the_tester_passes_them():
    options = {"device": "cuda", "effort": "quick", "max_size": 3, "seconds": 1, "save": None}
    with closing(Runner()) as runner:
        (report,) = [checker.run() for checker in library_checks("opsem", [ops.gather_rows], options, runner)]
    assert not report.failures and all(report.dtypes.values()), str(report)  # the simulator is too slow for a pass


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_round_as_numpy_rounds_them(dtype):
    @operator
    def narrow(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: cast(x[i], dtype))

    ends = [0, 1, 0x3FF, 0x400, 0x7BFF, 0x7C00, 0x7E01, 0x7F7F, 0x7F80, 0x8000, 0x8001, 0xFC00]
    bits = np.array([*ends, *below(1 << 16, 100)], np.uint16)
    with np.errstate(all="ignore"):
        halves, following = bits.view(dtype), (bits + 1).view(dtype)
        ties = halves.astype(float) / 2 + following.astype(float) / 2
    for x in (np.outer(ties, [1, 1 - 2**-40, 1 + 2**-40]), ties.astype("float32"), np.float32([65520, 1e-30, 3e38])):
        np.testing.assert_array_equal(on_device(narrow, x).astype(float), opsem.evaluate(narrow, x).astype(float))
    np.testing.assert_array_equal(on_device(ops.maximum, halves, halves).astype(float), halves.astype(float))


@pytest.mark.parametrize(
    "case",
    [
        (ops.gather_rows, real(3, 2), np.array([0, 2**40])),
        (ops.gather_rows_grad, real(2, 2), real(3, 2), np.array([-(2**62), 1])),
        (ops.split, real(3), np.array([2**63 - 1, 2**63 - 1, 5]), 0),
        (ops.add, real(3), real(2)),
        (ops.add, real(3), real(3, dtype="float64")),
        (ops.sum_axis, real(3), 1),
        (ops.one_hot, np.array([0]), 10**15),
        (ops.tile, real(3)),
        (look_up, real(3), np.array([3])),
        (picked, real(3), lambda k: 3 * k),
    ],
    ids=lambda case: case[0].name,
)
def test_bad_input_gets_the_error_of_the_reference(case):
    with pytest.raises(opsem.SpecError) as expected:
        opsem.evaluate(*case)
    with pytest.raises(opsem.SpecError) as found:
        ThroughDevice(opsem.compile(case[0]), "cuda")(*case[1:])
    assert str(found.value) == str(expected.value)


def test_a_warm_call_still_checks_the_data():
    x = real(3, 2)
    on_device(ops.gather_rows, x, np.array([0, 2]))
    with pytest.raises(opsem.SpecError, match=r"rows\[1\] = 3"):
        ThroughDevice(opsem.compile(ops.gather_rows), "cuda")(x, np.array([0, 3]))
    assert_agree(on_device(ops.gather_rows, x, np.array([1, 1])), x[[1, 1]])


def test_sizes_that_depend_on_data_may_change_between_calls():
    x = real(5)
    for lengths in ([2, 3], [2, 3], [4, 1]):
        assert_agree(on_device(ops.split, x, np.array(lengths), 0), np.split(x, lengths[:1]))
        keys = np.repeat([0, 1], lengths)
        assert_agree(on_device(ops.partition, keys, x, 2), np.split(x, lengths[:1]))


def test_a_plan_is_not_repeated_for_a_number_that_is_only_equal():
    x = real(2)
    for value in (0.0, -0.0):
        assert np.signbit(on_device(ops.pad, x, (1,), (0,), (0,), value)[0]) == np.signbit(value)


def test_integers_beyond_64_bits_are_left_to_the_reference():
    counts, kernel = np.array([2**62, 2**62, -(2**62)]), opsem.compile(total)
    assert kernel(cuda.to_device(counts)).copy_to_host() == 2**62
    assert "64-bit" in kernel.why_not(cuda.to_device(counts))


def test_a_new_size_or_layout_compiles_nothing(monkeypatch):
    seen, maker = set(), kernels.kernel
    monkeypatch.setattr(kernels, "kernel", lambda *key: seen.add(key) or maker(*key))
    for x in (real(5, 2, 3), real(4, 7, 2), real(2, 3, 4).T):
        on_device(ops.sum_axis, x, 1)
    assert len(seen) == 1


def test_arguments_on_the_host_join_those_on_the_device():
    x, kernel = real(4, 2), opsem.compile(ops.gather_rows)
    for rows in ([3, 0], [1, 1]):
        assert_agree(kernel(cuda.to_device(x), rows=rows).copy_to_host(), x[rows])
    for axis in (0, 1):
        flipped = opsem.compile(ops.flip)(cuda.to_device(x), cuda.to_device(np.array(axis)))
        assert_agree(flipped.copy_to_host(), np.flip(x, axis))


def test_out_receives_the_result():
    x, out, kernel = real(2, 3), cuda.device_array((2, 3), "float32"), opsem.compile(ops.relu)
    assert kernel(cuda.to_device(x), out=out) is out
    assert_agree(out.copy_to_host(), x.clip(0))
    with pytest.raises(opsem.SpecError, match=r"out must be on the GPU, and hold float32 with shape \(2, 3\)"):
        kernel(cuda.to_device(x), out=x)


def test_no_part_of_out_is_written_unless_all_of_it_can_be():
    x = cuda.to_device(real(2, 2))
    out = cuda.to_device(np.zeros((2, 2), "float32")), cuda.to_device(np.zeros((2, 2), "float32", order="F"))
    with pytest.raises(opsem.SpecError, match="out must be contiguous"):
        opsem.compile(ops.mul_grad)(x, x, x, out=out)
    assert not out[0].copy_to_host().any()


@pytest.mark.parametrize(
    "case",
    [
        (ops.matmul_grad, real(2, 3, 5), real(2, 4, 3).mT, real(4, 5)),
        (ops.attention_grad, real(2, 2, 3), real(2, 2, 3), real(2, 5, 3), real(2, 5, 3), True),
        (ops.partition, KEYS[:9], real(9, 2), 4),
        (ops.sum_axis, real(0, 2), 1),
        (ops.mse, real(5), real(5)),
        (ops.matmul, real(2, 3, dtype="float16"), real(3, 2, dtype="float16")),
        (ops.matmul, real(2, 3, dtype="int32"), real(3, 2, dtype="int32")),
    ],
    ids=lambda case: case[0].name,
)
def test_tensors_of_pytorch_give_tensors_of_pytorch(case, monkeypatch):
    torch = pytest.importorskip("torch")
    op, *args = case
    if jit.IS_SIMULATED:  # the simulator's memory is the host's
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    elif not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no GPU")
    place = "cpu" if jit.IS_SIMULATED else "cuda"
    tensors = [
        torch.from_numpy(x).to(place).requires_grad_(x.dtype.kind == "f") if hasattr(x, "shape") else x for x in args
    ]
    assert opsem.compile(op).why_not(*tensors) is None
    found = leaves(opsem.compile(op)(*tensors))
    assert {each.device.type for each in found} == {place}
    assert_agree([each.cpu().numpy() for each in found], leaves(opsem.evaluate(*case)))
