"""A narrowed domain holds for every call, and is still covered."""

import numpy as np
import own_operators as own
import pytest
from hypothesis import find, given, settings

import opsem
from opsem import ops
from opsem.differential import UsageError


def calls(op, **options):
    seen = []

    def kernel(*args, **named):
        seen.append((*args, *named.values()))
        return opsem.evaluate(op, *args, **named)

    assert opsem.check(op, kernel, **{"effort": "quick", **options}).cases == len(seen)
    return seen


def test_ranks_and_fixed_arguments():
    seen = calls(ops.softmax, ranks=[2, 4], fixed={"axis": -1})
    assert {(x.ndim, axis) for x, axis in seen} == {(2, -1), (4, -1)}


def test_ranks_hold_for_each_tensor_that_can_have_them():
    assert {(x.ndim, y.ndim) for x, y in calls(ops.add, ranks=2)} == {(2, 2)}
    assert {(x.ndim, rows.ndim) for x, rows in calls(ops.gather_rows, ranks=[3])} == {(3, 1)}
    assert {y.ndim for _, y in calls(ops.add, ranks={"y": [1]})} == {1}


def test_a_predicate_is_met_by_construction():
    seen = calls(ops.softmax, requires=lambda x: x.shape[-1] % 16 == 0, effort="standard")
    sizes = {x.shape[-1] for x, _ in seen}
    assert all(size % 16 == 0 for size in sizes) and len(sizes) > 15 and max(sizes) > 2**16


def test_a_domain_of_large_tensors_gets_fewer_cases():
    seen = calls(ops.matmul, requires=lambda a, b: (a.shape % 64 == 0) & (b.shape % 64 == 0), min_size=1)
    assert 10 < len(seen) < 900 and len({(a.shape, b.shape) for a, b in seen}) > 3


def test_a_predicate_on_values():
    seen = calls(ops.div, requires=lambda x, y: (abs(x) <= 3) & (y > 0.25))
    assert all((abs(x) <= 3).all() and (y > 0.25).all() for x, y in seen)


def test_sizes_layouts_and_finite_values():
    seen = calls(ops.matmul, min_size=2, max_size=40, layouts=["contiguous"], finite=True)
    tensors = [x for args in seen for x in args]
    assert {2, 40} <= {size for x in tensors for size in x.shape} <= set(range(2, 41))
    assert all(x.flags.c_contiguous and np.isfinite(x).all() for x in tensors)


@pytest.mark.parametrize("shape", [(3, 1237), [(3, 1237), (1237,)], {"w": (3, 1237)}])
def test_production_shapes_are_added(shape):
    assert sum(w.shape == (3, 1237) for w, _ in calls(ops.mv, shapes=[shape])) >= 3


def test_keyword_parameters_reach_a_kernel_only_on_request():
    assert {len(args) for args in calls(ops.cross_entropy)} == {2}
    assert {args[2] for args in calls(ops.cross_entropy, vary=["reduction"])} == {"mean", "sum", "none"}
    assert any((labels == -100).any() for _, labels, _ in calls(ops.cross_entropy, fixed={"ignore_index": -100}))


def test_narrow_indices_fit_their_dtype():
    seen = calls(ops.gather_rows, index_dtypes=["int8"], effort="standard")
    assert {rows.dtype.name for _, rows in seen} == {"int8"} and max(rows.max(initial=0) for _, rows in seen) == 127


def test_a_time_budget_ends_the_run_and_is_reported():
    report = opsem.check(ops.tile, np.tile, ["float32", "int8"], seconds=1e-9, raise_exception=False)
    assert report.cases < 20 and all(report.dtypes.values()) and len(report.dtypes) == 2
    assert report.status == "undecided" and "did not fit" in str(report)


def test_a_kernel_that_validates_passes():
    assert opsem.check(ops.gather_rows, lambda *a: opsem.evaluate(ops.gather_rows, *a), effort="quick", validation=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": ["flaot32"]}, "did you mean float32"),
        ({"dtypes": ["int32"]}, "softmax takes floats"),
        ({"rank": 2}, "did you mean ranks"),
        ({"fixed": {"dim": 0}}, "no parameter 'dim'; it takes x, axis"),
        ({"fixed": {"axis": 3}, "ranks": [2]}, "no arguments fit"),
        ({"shapes": (3, 4)}, "takes a list"),
        ({"gradients": True}, "torch"),
        ({"device": "cuda"}, "cannot go on 'cuda'"),
        ({"out": True}, r"cannot be called as a kernel of softmax\(x, axis, out=\)"),
    ],
)
def test_a_wrong_call_names_its_cause(options, message):
    with pytest.raises(UsageError, match=message):
        opsem.check(ops.softmax, lambda x, axis: x, **options)


@pytest.mark.parametrize("op", [ops.reshape, ops.matmul_grad, own.pieces, own.interleaved], ids=lambda op: op.name)
def test_the_strategy_draws_valid_arguments(op):
    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(opsem.cases(op, dtypes=["float32", "int16"]))
    def accepted(args):
        assert opsem.evaluate(op, *args) is not None

    accepted()


def test_the_strategy_shrinks():
    quiet = settings(derandomize=True, database=None)
    x, _ = find(opsem.cases(ops.tile, ranks=[1]), lambda args: len(args[0]) > 2, settings=quiet)
    assert x.tolist() == [1, 2, 3]
