"""Faults that lie beyond the sizes that are run, or outside the kernel's own code. None is proved, or passes."""

import functools

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import opsem  # noqa: E402
from opsem.frontends.triton.findings import Finding  # noqa: E402

QUIET = {"effort": "quick", "layouts": ["contiguous"], "save": None, "raise_exception": False}


@triton.jit
def _double(x, out, n, HOW: tl.constexpr = "", SHAPE: tl.constexpr = (1,), BLOCK: tl.constexpr = 64):
    first, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    at = first.to(tl.int64) * BLOCK + lanes
    inside = at < n
    if HOW == "narrow":
        inside = lanes < n - first * BLOCK
    if HOW == "typo":
        inside = at < length  # noqa: F821
    if HOW == "no mask" or SHAPE[0] > 100_000:
        inside = lanes >= 0
    values = 2 * tl.load(x + at, mask=inside, other=0)
    if HOW == "garbage":
        values += tl.load(x + at, mask=at < 0) * 0
    if HOW == "int32":
        values = 2 * tl.load(x + at, mask=inside, other=0).to(tl.int32)
    tl.store(out + at, values, mask=inside)


def double(x, out=None, kernel=_double, **constants):
    out = torch.empty_like(x) if out is None else out
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), **constants)
    return out


def when_huge(how):
    return lambda x: double(x, HOW=how if len(x) > 1 << 30 else "")


def tuned(kernel):
    return triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 16)], key=["n"])(kernel)


TUNED = tuned(_double)


def tuned_in_place(x):
    x = x.clone()
    return double(x, x, TUNED if len(x) > 1 << 30 else _double)


def falling_back(x):
    try:
        return double(x, BLOCK=functools.cache(lambda _: 64)(len(x)))
    except TypeError:
        return 2 * x


FAULTS = {
    "a kernel that never compiles": (lambda x: double(x, HOW="typo"), "bounds", "does not compile: NameError"),
    "one that does not compile at some sizes": (when_huge("typo"), "bounds", "does not compile: NameError"),
    "a product that an int64 does not widen": (lambda x: double(x, HOW="narrow"), "overflow", "does not wrap"),
    "no value, times 0": (when_huge("garbage"), "value", "a masked load with no `other`"),
    "a first call": (tuned_in_place, "value", "restore_value"),
    "an error of tracing that is caught": (falling_back, "bounds", "on tensors, but not on symbols"),
    "a shape as a constexpr": (lambda x: double(x, SHAPE=x.shape), "bounds", "only with x.shape[0] as in the example"),
    "an offset": (lambda x: double(x) + x.storage_offset(), "value", "offset in its storage"),
    "a float for a grid": (lambda x: _double[(len(x) / 64,)](x, x, len(x)), "bounds", "has a float"),
}


@pytest.mark.parametrize(("launcher", "goal", "why"), FAULTS.values(), ids=FAULTS)
def test_it_is_unknown_and_the_report_says_why(launcher, goal, why):
    found = opsem.verify(lambda x: 2 * x, launcher, example=[torch.randn(9)], **QUIET).goals[goal]
    assert (found.status, why in found.reason) == ("unknown", True), found


def test_an_int32_that_is_stored_as_an_int64_may_wrap_but_one_that_is_loaded_does_not():
    assert opsem.verify(None, lambda x: double(x, HOW="int32"), example=[torch.arange(9)], **QUIET).status == "unknown"
    assert opsem.verify(None, double, example=[torch.arange(9).int()], **QUIET).ok


def test_the_example_says_whether_an_argument_requires_a_gradient():
    def launcher(x):
        return double(x, HOW="no mask" if x.requires_grad else "")

    assert opsem.verify(None, launcher, example=[torch.randn(9)], **QUIET).ok
    proof = opsem.verify(None, launcher, example=[torch.randn(9, requires_grad=True)], **QUIET)
    assert "outside x" in proof.goals["bounds"].reason


def test_what_a_launcher_in_place_returns_is_a_result_too():
    def launcher(x):
        return torch.zeros_like(double(x, x))

    assert (
        "but is 0"
        in opsem.verify(lambda x: x.mul_(2), launcher, example=[torch.randn(9)], **QUIET).goals["value"].reason
    )


@triton.jit
def _block_sums(x, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, mask=at < n, other=0.0), 0))


@triton.jit
def _add_up(sums, out, n, BLOCK: tl.constexpr):
    total = 0.0
    for k in range(tl.cdiv(n, BLOCK)):
        total += tl.load(sums + k)
    tl.store(out, total)


BLOCK_SUMS, ADD_UP = tuned(_block_sums), tuned(_add_up)


def summed(x, has_second_kernel):
    sums, out = x.new_zeros(triton.cdiv(len(x), 4)), x.new_empty(())
    BLOCK_SUMS[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, sums, len(x))
    if not has_second_kernel:
        return sums.sum()
    ADD_UP[(1,)](sums, out, len(x))
    return out


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize(
    ("has_second_kernel", "way"), [(False, "in a first call"), (True, "for _block_sums and with BLOCK=16")]
)
def test_configurations_that_are_right_alone_and_wrong_together(has_second_kernel, way):
    report = opsem.check(
        torch.sum, lambda x: summed(x, has_second_kernel), example=[torch.randn(40)], ranks=[1], **QUIET
    )
    assert (report.failures[0].kind, way in report.failures[0].message) == ("wrong value", True)


def test_a_count_of_warps_that_triton_refuses():
    with opsem.emulate():
        double(torch.ones(3))
        with pytest.raises(AssertionError, match="power of 2"):
            double(torch.ones(3), num_warps=5)
        with pytest.raises(Finding, match="outside x"):
            double(torch.ones(3), HOW="no mask", num_warps=8)
