"""Every faulty kernel of the corpus is caught, and no correct one."""

from functools import partial

import numpy as np
import own_operators as own
import pytest
from corpus import CORRECT, FAULTY
from corpus.entries import widened
from corpus.parts import erf, tanh_gelu

import opsem
from opsem import ops
from opsem.differential.bindings import own_kernels
from opsem.spec.operators import catalogue


def each(entries):
    """A kernel is tried in its last dtype only. benchmarks/caught.py runs them all, at the standard effort."""
    entries = {(e.family, e.op, e.name): e for e in entries}.values()
    return pytest.mark.parametrize("entry", entries, ids=[f"{e.op.name}-{e.name}-{e.dtype}" for e in entries])


@each(FAULTY)
@pytest.mark.usefixtures("unshrunk")
def test_a_faulty_kernel_is_caught(entry):
    report = opsem.check(entry.op, entry.kernel, entry.dtype, raise_exception=False, save=None, **entry.options)
    (failure,) = report.failures
    assert failure.kind != "exception" or "corpus" in failure.message


# Beyond the basics, one kernel for each operator.
@each({(e.op, e.family == "basics" and (e.name, e.dtype)): e for e in CORRECT}.values())
def test_a_correct_kernel_passes(entry):
    # The standard effort takes seconds, so only about one in four gets it.
    is_sampled = entry.family == "basics" and entry.dtype == "float32" and len(entry.name) % 4 == 0
    effort = "standard" if is_sampled else "quick"
    assert opsem.check(entry.op, entry.kernel, entry.dtype, effort=effort, **entry.options).worst <= 1


OWN = [own.pieces, own.segment_sums, own.shuffled, own.even_entries, own.blocks, own.smoothed, own.pieces.gradient]
UNBOUND = [op for name, op in catalogue().items() if name.removesuffix("_grad") not in own_kernels("torch")]
"""test_libraries.py checks PyTorch's kernels against the others."""


@pytest.mark.parametrize("op", [*UNBOUND, *OWN], ids=lambda op: op.name)
def test_every_operator_gets_valid_cases(op):
    report = opsem.check(op, partial(opsem.evaluate, op), effort="quick", max_size=40)
    assert report.cases > 100


def test_an_axis_that_cannot_be_made_long_is_no_pass():
    report = opsem.check(own.even_entries, lambda x, places: x[places], effort="quick", raise_exception=False)
    assert report.status == "undecided" and "or built, with places.shape[0] = 131" in str(report)


def test_half_precision_says_which_bound_a_kernel_meets():
    exact = widened(lambda x: 0.5 * x * (1 + erf(x / np.sqrt(2))))
    assert opsem.check(own.gelu, exact, "bfloat16", effort="quick").fused is True
    assert opsem.check(own.gelu, widened(tanh_gelu), "bfloat16", effort="quick").fused is False


def test_a_run_that_decided_nothing_is_not_a_pass():
    report = opsem.check(ops.tile, np.tile, max_size=0, ranks=[1], raise_exception=False)
    assert (report.status, report.ok, report.failures) == ("undecided", False, [])
    with pytest.raises(AssertionError, match="no element could be decided"):
        opsem.check(ops.tile, np.tile, max_size=0, ranks=[1])


def reshapes_its_input(x, y):
    total = x + y
    x.shape = (*x.shape, 1)
    return total


def empties_its_list(keys, parts):
    return opsem.evaluate(ops.gather_by_key, keys, [parts.pop(0) for _ in range(len(parts))])


@pytest.mark.parametrize(("op", "kernel"), [(ops.add, reshapes_its_input), (ops.gather_by_key, empties_its_list)])
def test_a_change_to_a_shape_or_a_list_is_a_change_of_input(op, kernel):
    assert opsem.check(op, kernel, effort="quick", raise_exception=False).failures[0].kind == "input changed"


def test_a_contiguous_tensor_is_aligned_as_the_libraries_own_are():
    def kernel(x, y):
        assert x.ctypes.data % 64 == y.ctypes.data % 64 == 0
        return x + y

    assert opsem.check(ops.add, kernel, effort="quick", layouts="contiguous").ok
    assert not opsem.check(ops.add, kernel, effort="quick", raise_exception=False).ok


def test_an_unsound_definition_is_not_blamed_on_the_kernel():
    with pytest.raises(ValueError, match="fault is in the definition"):
        opsem.check(own.off_the_end, lambda x: np.roll(x, -1))


def test_the_report_says_what_was_covered():
    report = opsem.check(ops.sum_axis, np.sum, ["float32", "float64"])
    assert report.ranks >= {1, 2, 3, 4, 5} and {0, 1, 256, 257} <= report.sizes and max(report.sizes) > 2**16
    assert len(report.layouts) == 9 and list(report.dtypes) == ["float32", "float64"]
    assert 0 < report.worst < 1 and report.entries["exactly"] and report.entries["undecided"]
    assert all(word in str(report) for word in ("ranks", "transposed", "float64", "undecided", "of its standard bound"))
