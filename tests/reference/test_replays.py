"""A call that is replayed gives what an ordinary one does, on other data too."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import test_counting_forms as forms
from test_random_operators import random_operator

from opsem import SpecError, evaluate, ops
from opsem.reference import replays
from opsem.reference.calls import Call
from opsem.reference.codegen import source
from opsem.spec import Mask, Tensor, for_all, operator, tensor, where
from opsem.spec.terms import const


@pytest.fixture(autouse=True)
def recorded_at_once(monkeypatch):
    monkeypatch.setattr(replays, "PATIENCE", 1)
    monkeypatch.setattr(replays, "_kinds", {})
    monkeypatch.setattr(replays, "_latest", {})


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]


def outcome(run, args):
    try:
        found = leaves(run())
    except SpecError as error:
        return str(error)
    arrays = [each for each in found if isinstance(each, np.ndarray)]
    for k, array in enumerate(arrays):
        assert array.flags.carray
        assert not any(np.shares_memory(array, other) for other in [*arrays[:k], *leaves(args)])
    seen = [(type(each), np.shape(each), np.asarray(each).dtype, np.asarray(each).tobytes()) for each in found]
    for array in arrays:
        array[...] = 1  # a result is the caller's to change
    return seen


def assert_same(op, *args, **options):
    replayed = outcome(lambda: evaluate(op, *args, **options), args)
    assert replayed == outcome(lambda: Call(op, *args, **options).evaluate(), args)


def redrawn(value, rng, turn):
    """Other entries in the same layout. The last turns have infinities and NaNs, and integers that may be refused."""
    if isinstance(value, list | tuple):
        return type(value)(redrawn(part, rng, turn) for part in value)
    if isinstance(value, np.ndarray):
        entries = rng.choice(value.ravel(), value.shape, replace=turn == 1) if value.size else value
        odd = {"f": [np.inf, np.nan, -0.0], "i": [-1, 1, 40]}.get(value.dtype.kind)
        if odd and turn > 1:
            entries = np.where(rng.random(value.shape) < 0.2, rng.choice(odd, value.shape), entries)
        value[...] = entries
    return value


def assert_same_on_other_data(op, args, rng):
    for turn in range(4):
        assert_same(op, *args)
        args = redrawn(args, rng, turn)
    assert_same(op, *args)


@pytest.mark.parametrize("name", [name for name in ops.__all__ if not name.endswith("_grad")])
def test_the_catalogue(name):
    values = pytest.importorskip("test_catalogue_values")
    op = getattr(ops, name)
    for seed in (3, 7):
        draw = values.Draw(seed, large=seed == 7)
        args = values.CASES[name][1](draw)
        y = Call(op, *args).evaluate()
        assert_same_on_other_data(op, args, draw.rng)
        if f"{name}_grad" in ops.__all__:
            dy = values.mapped(lambda part, draw=draw: draw.array(part.shape), y[-1] if type(y) is tuple else y)
            args = values.CASES[name][1](values.Draw(seed, large=seed == 7))
            assert_same_on_other_data(op.gradient, (dy, *args), draw.rng)


@pytest.mark.parametrize("form", forms.FORMS)
def test_counting_forms(form, thresholds):
    rng = np.random.default_rng(len(form))
    if len(form) % 2:
        thresholds(SMALL=0, _FEW=0)
    assert_same_on_other_data(forms.defined(form), forms.drawn(rng, 7, keys=3), rng)


@pytest.mark.parametrize("seed", range(12))
def test_random_operators(seed):
    rng = np.random.default_rng(seed)
    x, y, z = rng.integers(-3, 4, (3, 4)), rng.integers(-3, 4, 4), rng.integers(3, size=3).astype("int32")
    dtype = ["int64", "float32", "bfloat16"][seed % 3]
    assert_same_on_other_data(random_operator(seed), (x.astype(dtype).T, y.astype(dtype), z, 1), rng)


def test_a_replay_makes_no_call(monkeypatch):
    x = np.arange(6.0).reshape(3, 2)
    evaluate(ops.gather_rows, x, rows=np.array([0, 1], "int32"))
    with pytest.raises(SpecError, match=r"rows\[1\] = 3"):
        evaluate(ops.gather_rows, x, rows=np.array([0, 3], "int32"))
    monkeypatch.setattr(replays, "Call", None)
    assert evaluate(ops.gather_rows, -x, rows=np.array([2, 2], "int32")).tolist() == [[-4, -5]] * 2


def test_a_view_at_a_place_that_data_chose_is_found_again():
    @operator
    def picked(x: Tensor, flags: Mask):
        _, (rows, n) = x.dims(2), flags.dims(2)
        return tensor([rows], lambda i: x[(k := where(for_all(n, lambda j: flags[i[0], j]), 1, 2)), k])

    x = np.arange(2500.0).reshape(50, 50).T
    assert [evaluate(picked, x, np.array([[True, flag]])).item() for flag in (True, False)] == [51, 102]


def test_scalars_that_are_equal_in_python_are_told_apart():
    x = np.ones((2, 2))
    for value in (0.0, -0.0, np.nan, -np.nan, 0, False, np.float32(0), np.array(1.0), np.array(2.0)):
        assert_same(ops.pad, x, (1, 0), (0, 0), (0, 0), value)
    for axis in (1, True, 1.0, np.array(1), np.array(0)):
        assert_same(ops.sum_axis, x, axis)
    for reps in ((1, 2), (True, 2), (1.0, 2), np.array([1, 2]), np.array([2, 1]), [np.array(1)] * 2, [np.array(2)] * 2):
        assert_same(ops.tile, x, reps)


def test_a_scalar_keeps_its_unit():
    for unit in ("s", "ms"):
        assert_same(ops.identity, np.timedelta64(1, unit))


def test_the_latest_replay_serves_no_other_form():
    x = np.arange(6.0).reshape(2, 3)
    for other in (x.T, x[::-1], x.view("int64"), x.astype(">f8"), np.ma.array(x), x.tolist(), x[0]):
        for _ in range(3):
            evaluate(ops.flip, x, 0)
        assert_same(ops.flip, other, 0)


def test_the_runtime_has_no_name_twice():
    """A recording runs all of its functions in one namespace."""
    for module in source.MODULES:
        assert all(source.RUNTIME[name] is value for name, value in vars(module).items() if name[:2] != "__")


def test_one_array_may_be_two_arguments():
    x = np.arange(3000.0)
    for args in ((x, x, x), (x, -x, x + 1)):
        assert_same(ops.mul_grad, *args)
        assert_same(ops.add_grad, *args)


def test_the_error_state_is_neither_used_nor_changed():
    with np.errstate(all="raise"):
        for _ in range(3):
            assert evaluate(ops.log, np.zeros(1)).tolist() == [-np.inf]
        assert set(np.geterr().values()) == {"raise"}


def test_threads_share_a_replay():
    def run(k):
        return evaluate(ops.one_hot, np.full(500, k % 7), 7).argmax(1).tolist() == [k % 7] * 500

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(400)))


def test_a_thread_never_runs_a_definition_that_another_has_half_traced():
    first, found = iter([True]), []

    @operator
    def doubled(x: Tensor):
        if next(first, False):
            with ThreadPoolExecutor(1) as pool:
                found.append(pool.submit(evaluate, doubled, [1.0]).result())
        return x * 2

    assert [evaluate(doubled, [3.0]), *found] == [6, 2]


def test_threads_that_plan_at_once_share_their_terms():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            made = list(pool.map(lambda _: [const(10**9 + k) for k in range(20_000)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(leaves(made))) == 20_000


def test_changing_shapes_keep_the_memory_bounded(monkeypatch):
    monkeypatch.setattr(replays, "_MOST_KINDS", 8)
    assert all(evaluate(ops.relu, np.ones(n)).shape == (n,) for n in range(30))
    assert len(replays._kinds) <= 8


def test_sizes_are_constants_until_they_change(monkeypatch):
    x = np.arange(4.0)
    for keys in ([0, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 1]):
        assert_same(ops.partition, np.array(keys), x, 2)
    monkeypatch.setattr(replays, "Call", None)
    assert [part.tolist() for part in evaluate(ops.partition, np.array([0, 1, 0, 0]), x, 2)] == [[0, 2, 3], [1]]


def test_lengths_are_constants_until_they_change(monkeypatch):
    x = np.arange(6.0)
    for lengths in ([2, 4], [2, 4], [5, 1]):
        assert_same(ops.split, x, np.array(lengths), 0)
    monkeypatch.setattr(replays, "Call", None)
    assert [part.tolist() for part in evaluate(ops.split, x, np.array([3, 3]), 0)] == [[0, 1, 2], [3, 4, 5]]
