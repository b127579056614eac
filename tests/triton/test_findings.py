"""What `check` finds in Triton kernels with no GPU, and what it lets pass."""

import inspect
import re

import pytest

from opsem.differential.running.blame import described, is_refusal

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
import triton_kernels as right  # noqa: E402

import opsem  # noqa: E402
from opsem.frontends.triton.findings import Finding  # noqa: E402
from opsem.spec import Tensor, max_over, operator, require, sum_over, tensor  # noqa: E402


@operator
def doubled(x: Tensor):
    x.dims(1)
    return tensor(x.shape, lambda i: 2 * x[i])


@operator
def total(x: Tensor):
    x.dims(1)
    return tensor([1], lambda _: sum_over(x.shape[0], lambda k: x[k]))


@operator
def greatest(x: Tensor):
    require(x.dims(1)[0] > 0)
    return tensor([1], lambda _: max_over(x.shape[0], lambda k: x[k]))


def checked(op, kernel, **options):
    options = {"layouts": ["contiguous"], "max_size": 100, "effort": "quick", "save": None, "max_failures": 1} | options
    return opsem.check(op, kernel, library="torch", raise_exception=False, finite=True, **options)


def at(kernel, words):
    """The place of the first line of the kernel that has these words."""
    lines, start = inspect.getsourcelines(kernel.fn)
    return f"{__file__}:{start + next(k for k, line in enumerate(lines) if words in line)}"


@triton.jit
def _double(x, out, n, FAULT: tl.constexpr = None, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    values = tl.load(x + at, mask=inside | (FAULT == "read"))
    if FAULT == "assembly":
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    if FAULT == "tail":
        inside &= at < 16
    if FAULT == "wide" and BLOCK == 32:
        values += at == 20
    tl.store(out + at, values * 2, mask=inside | (FAULT == "write"))


def launcher(fault, kernel=_double):
    def double(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), fault)
        return out

    return double


def test_a_right_kernel_passes_and_the_report_says_what_was_run():
    report = checked(doubled, launcher(None), dtypes=["float32", "bfloat16"])
    assert report.status == "passed"
    assert "Triton kernels run on NumPy: _double" in str(report)
    assert "not covered: races between the warps of one program" in str(report)
    assert "overflow: from x (2147483649,) on, in program (134217728, 0, 0) of _double, an int32" in str(report)


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize(("message", "status"), [("a row is too long", "passed"), ("CUDA error 700", "failed")])
def test_a_runtime_error_is_a_refusal_unless_it_tells_of_a_mishap(message, status):
    def double(x):
        if x.numel() > 300:
            raise RuntimeError(message)
        return launcher(None)(x.reshape(-1).contiguous()).view(x.shape)

    options = {"effort": "quick", "save": None, "raise_exception": False}
    report = opsem.check(lambda x: 2 * x, double, example=(torch.randn(40),), **options)
    assert (report.status, message in str(report)) == (status, True)


@pytest.mark.parametrize(
    ("fault", "verb", "name", "line"), [("read", "reads", "x", "tl.load"), ("write", "writes", "out", "tl.store")]
)
def test_an_access_outside_its_tensor_fails_though_the_result_is_right(fault, verb, name, line):
    (failure,) = checked(doubled, launcher(fault)).failures
    assert failure.kind == "out of bounds"
    assert failure.args[0].shape == (1,)
    assert failure.message.startswith(f"program (0, 0, 0), lane [1] of _double {verb} at offset 1, outside {name}")
    assert at(_double, line) in failure.message
    with pytest.raises(Finding, match="outside"):
        exec(
            failure.snippet.replace("kernel = double", "").replace("object_at(", "(lambda _: op)("),
            {"kernel": launcher(fault), "op": doubled},
        )


def test_the_cells_between_a_tensors_elements_are_not_its_own():
    (failure,) = checked(doubled, launcher(None), layouts=["stepped"]).failures
    assert "reads at offset 1, outside x, which has shape (2,) and strides (2,)" in failure.message


def test_a_result_that_is_never_written():
    (failure,) = checked(doubled, launcher("tail")).failures
    assert (failure.kind, failure.flaw.index) == ("undefined value", (16,))
    assert f"never written, from empty_like (at {__file__}:" in failure.message


def test_inline_assembly_is_undecided():
    report = checked(doubled, launcher("assembly"))
    assert (report.status, report.failures) == ("undecided", [])
    assert report.undecided == [f"this needs a GPU: inline assembly (at {at(_double, 'inline_asm')})"]


def test_a_fault_of_one_configuration_names_it():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=["n"])(_double)
    assert checked(doubled, launcher(None, tuned)).ok
    (failure,) = checked(doubled, launcher("wide", tuned)).failures
    assert re.match(r"with BLOCK=32, .* for _double, out\[20\] should be", failure.message)
    assert "with opsem.emulate(config=1):" in failure.snippet


@pytest.mark.usefixtures("unshrunk")
def test_a_tuned_kernel_that_does_not_compile_is_not_blamed_for_the_missing_gpu():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (12, 24)], key=["n"])(_double)
    assert "must be a power of 2" in checked(doubled, launcher(None, tuned)).failures[0].message


@pytest.mark.parametrize("restored", [[], ["x"]])
def test_an_autotuner_must_restore_what_is_updated_in_place(restored):
    configs = [triton.Config({"BLOCK": 16}, num_warps=warps) for warps in (1, 2)]
    tuned = triton.autotune(configs, key=["n"], restore_value=restored)(_double)
    report = checked(doubled, lambda x: tuned[(triton.cdiv(len(x), 16),)](x, x, len(x)) and None, inplace="x")
    assert report.ok == bool(restored)
    assert restored or report.failures[0].message.startswith("in a first call, where the autotuner runs the kernel")


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize("guard", ["fallback", "caught"])
def test_a_launcher_that_could_do_without_its_kernel_does_not(guard):
    def double(x):
        if guard == "fallback":
            return launcher("read")(x) if x.is_cuda else 2 * x
        try:
            return launcher("read")(x)
        except Exception:
            return 2 * x

    assert checked(doubled, double).failures[0].kind == "out of bounds"


@triton.jit
def _fold(x, out, n, HOW: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    if HOW == "no other":
        tl.atomic_max(out, tl.max(tl.load(x + at, mask=at < n)))
    elif HOW == "discarded":
        tl.atomic_max(out, tl.max(tl.where(at < n, tl.load(x + at, mask=at < n), -float("inf"))))
    else:
        part = tl.sum(tl.load(x + at, mask=at < n, other=0.0))
        if HOW == "racing":
            tl.store(out, tl.load(out) + part)
        elif HOW == "first clears":
            if tl.program_id(0) == 0:
                tl.atomic_xchg(out, 0.0)
            tl.atomic_add(out, part)
        elif HOW == "first replaces":
            first = tl.program_id(0) == 0
            tl.atomic_xchg(out, part, mask=first)
            tl.atomic_add(out, part, mask=~first)
        else:
            tl.atomic_add(out, part)


def folding(how, start):
    def fold(x):
        out = torch.empty(1) if start is None else torch.full([1], start)
        _fold[(triton.cdiv(len(x), 16),)](x, out, len(x), how)
        return out

    return fold


def test_a_masked_load_needs_an_other_only_if_it_reaches_a_result():
    assert checked(greatest, folding("discarded", -torch.inf)).ok
    (failure,) = checked(greatest, folding("no other", -torch.inf)).failures
    assert failure.kind == "undefined value"
    assert f"a masked load with no `other` (at {at(_fold, 'tl.load')})" in failure.message


def test_a_sum_into_memory_that_was_never_written():
    assert checked(total, folding("atomic", 0.0)).ok
    (failure,) = checked(total, folding("atomic", None), min_size=1).failures
    assert failure.kind == "undefined value" and "never written, from empty" in failure.message


def test_two_programs_that_race():
    (failure,) = checked(total, folding("racing", 0.0)).failures
    assert (failure.kind, failure.args[0].shape) == ("race", (17,))
    assert f"(at {at(_fold, 'tl.store')})" in failure.message


@pytest.mark.parametrize("how", ["first clears", "first replaces"])
def test_atomics_run_in_more_than_one_order(how):
    (failure,) = checked(total, folding(how, 0.0)).failures
    assert failure.message.startswith("with atomics in reverse order, out[0] should be")


@triton.jit
def _copy(x, out, to, step):
    tl.store(out + tl.program_id(1) * to, tl.load(x + tl.program_id(1) * step))


def test_programs_may_store_one_value_but_not_two():
    x, out = torch.arange(3.0), torch.empty(1)
    with opsem.emulate():
        _copy[(1, 3)](x, out, 0, 0)
        with pytest.raises(Finding, match=r"program \(0, 0, 0\) of _copy and program \(0, 2, 0\) .* different values"):
            _copy[(1, 3)](x, out, 0, 1)


def test_an_offset_that_wraps():
    x = torch.empty(2**31 + 1, dtype=torch.int8)[:: 2**30]  # its pages are never touched
    with opsem.emulate(), pytest.raises(Finding) as caught:
        _copy[(1, 3)](x, torch.empty(3, dtype=torch.int8), 1, x.stride(0))
    assert caught.value.kind == "overflow"
    assert f"program (0, 2, 0) of _copy, an int32 offset wraps from {2**31} to {-(2**31)}" in str(caught.value)


def test_a_block_that_is_too_large_for_triton_is_a_refusal():
    with opsem.emulate(), pytest.raises(triton.CompilationError) as caught:
        _double[(1,)](torch.zeros(1), torch.zeros(1), 1, BLOCK=1 << 21)
    assert is_refusal(caught.value) and described(caught.value).startswith("CompilationError: numel (2097152) exceeds")


def test_a_grid_that_cuda_refuses():
    with opsem.emulate(), pytest.raises(Finding, match="grid"):
        _copy[(1, 65536)](torch.zeros(1), torch.zeros(1), 0, 0)


def test_a_matrix_product_in_every_configuration():
    assert checked(opsem.ops.matmul, right.matmul, ranks=[2], layouts=["contiguous", "transposed"], min_size=1).ok


@triton.jit
def _unrolled(x, out, N: tl.constexpr):
    for k in tl.static_range(N):
        tl.store(out + k, 2 * tl.load(x + k))


def test_sizes_that_unroll_too_far_are_left_out_but_an_example_of_one_is_no_pass(monkeypatch):
    def double(x):
        _unrolled[(1,)](x.contiguous(), out := x.new_empty(x.shape), x.numel())
        return out

    monkeypatch.setattr("opsem.frontends.triton.lowering._MOST_UNROLLED", 12)
    options = {"ranks": [1], "effort": "quick", "save": None, "raise_exception": False}
    report = opsem.check(lambda x: 2 * x, double, example=(torch.randn(5),), **options)
    assert not report.failures
    assert "_unrolled with more than 12 turns of tl.static_range" in str(report)
    assert opsem.check(lambda x: 2 * x, double, example=(torch.randn(13),), **options).status == "undecided"
