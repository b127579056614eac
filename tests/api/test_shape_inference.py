import itertools
import json
import random

import numpy as np
import pytest

import opsem
from opsem import ops
from opsem.inference import Each
from opsem.spec import (
    Indices,
    Int,
    Tensor,
    Tensors,
    for_all,
    join,
    operator,
    require,
    sequence,
    sum_over,
    tensor,
)


@operator
def chunks(x: Tensor, parts: Int) -> Tensors:
    (n,) = x.dims(1)
    require(parts >= 1, "there is a part")
    require(n % parts == 0, "the parts are equal")
    return sequence(parts, lambda p: tensor([n // parts], lambda i: x[p * (n // parts) + i[0]]))


@operator
def ragged(lengths: Indices, depth: Int) -> Tensor:
    (n,) = lengths.dims(1)
    return tensor([sum_over(n, lambda k: lengths[k]), depth], lambda i: 0.0)


@operator
def stack(xs: Tensors) -> Tensor:
    require(xs.len >= 1, "there is a tensor")
    require(for_all(xs.len, lambda k: xs[k].shape == xs[0].shape), "the shapes are equal")
    return tensor(join(xs.len, xs[0].shape), lambda i: xs[i[0]][i[1:]])


@operator
def unproved(x: Tensor) -> Tensor:
    return tensor([x.shape[1] - 2, sum_over(x.shape[0], lambda k: k)], lambda i: 0.0)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["add", "n,1,3", "m,3"], "n,m,3"),
        (["add", "2x1", "(3,)"], "2,3"),
        (["add", "[2, 3]", ""], "2,3"),
        (["add", "()", "[]"], "()"),
        (["add", "0x3", " 1 , 3 "], "0,3"),
        (["add", "nx3", "2 × 1 × 1"], "2,n,3"),
        (["add", "max_len", "ctx,1"], "ctx,max_len"),
        (["mv", "out,in", "in"], "out"),
        (["sum_axis", "b,t,64", "-1"], "b,t"),
        (["sum_axis", "b,t,64", "axis=-3"], "t,64"),
        (["matmul", "b,1,n,k", "h,k,m"], "b,h,n,m"),
        (["reshape", "n,6", "2*n,3"], "2 * n,3"),
        (["strided_slice", "2*n", "0", "2*n", "2"], "n"),
        (["permute", "a,b,c", "2,0,1"], "c,a,b"),
        (["one_hot", "60,60,60,60", "d"], "60,60,60,60,d"),
        (["cross_entropy", "n,10", "n", "reduction=none", "ignore_index=-100"], "n"),
        (["add_grad", "n,m", "n,1", "m"], "n,1\nm"),
        (["mv", "m,n", "k"], "m\nif k == n (one element for each column)"),
    ],
)
def test_on_the_command_line(cli, arguments, expected):
    result = cli("shape", *arguments)
    assert (result.exit_code, result.output) == (0, expected + "\n")


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["add", "n,2,3", "4,3"], 1, 'sizes are equal or 1", but axis 1 of x is 2 and axis 0 of y is 4'),
        (["mv", "m,n", "n+1"], 1, "axis 1 of w is n and axis 0 of x is n + 1"),
        (["mv", "2,3,4", "4"], 1, '"w has rank 2", but w has shape 2,3,4'),
        (["sum_axis", "2,3", "-3"], 1, "x has shape 2,3 and axis is -3"),
        (["frob", "n,n", "2,3"], 1, "where n == 2"),
        (["sum_axis", "2,3", "a"], 2, "it must be a number"),
        (["add", "2"], 2, "missing a required argument: 'y'"),
        (["add", "2.5", "1"], 2, "argument x of add"),
        (["add", "2,,3", "1"], 2, "argument x of add"),
        (["add", "-1,3", "1"], 2, "a size cannot be negative"),
        (["add", "batchx3", "1"], 2, "write commas"),
        (["add", "1", "1", "--jsn"], 2, "--json"),
        (["numel", "2,3"], 2, "only an operator or a gradient has a shape"),
    ],
)
def test_what_is_refused(cli, arguments, status, said):
    result = cli("shape", *arguments)
    assert result.exit_code == status
    assert said in result.output


def test_json(cli):
    assert json.loads(cli("shape", "add", "n,1", "3", "--json").stdout)["results"] == [["n", 3]]
    assert json.loads(cli("shape", "--json", "add", "2", "3").stdout)["ok"] is False


def test_from_python():
    assert opsem.shape(ops.add, ("n", 1, 3), ("m", 3)) == ("n", "m", 3)
    assert opsem.shape(ops.tile, np.zeros((2, 3)), np.array([2, 1])) == (4, 3)
    for wrong in [(2.0,), (True,), (None,), 2, {2, 3}]:
        with pytest.raises(opsem.SpecError, match="argument x of add"):
            opsem.shape(ops.add, wrong, ())


def test_lists_and_data():
    assert opsem.shape(chunks, ("2*n",), 2) == (("n",), ("n",))
    assert opsem.shape(chunks, ("2*n",), 2).conditions == ()
    assert opsem.shape(chunks, (6,), "p").results == [Each(("6 // p",), "k", "p")]
    assert opsem.shape(stack, [(2, "n"), (2, "n"), (2, "n")]) == (3, 2, "n")
    found = opsem.shape(ragged, (5,), "d")
    assert (found, found.notes) == (("?", "d"), ("axis 0 depends on the values of lengths",))
    for call, label in [((chunks, ("2*n+1",), 2), "parts are equal"), ((stack, []), "there is a tensor")]:
        with pytest.raises(opsem.SpecError, match=label):
            opsem.shape(*call)


def test_an_operator_without_requirements_gets_no_made_up_shape():
    assert opsem.shape(unproved, (100, 5)) == (3, 4950)
    assert opsem.shape(unproved, (1, "n")).conditions[0].startswith("n - 2 >= 0")
    for wrong in [(5,), (5, 1)]:
        with pytest.raises(opsem.SpecError):
            opsem.shape(unproved, wrong)


def window_shape(x, start, size):
    if any(a + b > n for n, a, b in zip(x, start, size, strict=True)):
        raise ValueError
    return size


def slice_shape(x, start, stop, step):
    if any(not a <= b <= n for n, a, b in zip(x, start, stop, strict=True)):
        raise ValueError
    return np.empty(x)[tuple(map(slice, start, stop, step, strict=True))].shape


@pytest.mark.parametrize(
    ("op", "ranks", "oracle"),
    [
        (ops.add, (2, 3), np.broadcast_shapes),
        (ops.where, (2, 1, 2), np.broadcast_shapes),
        (ops.matmul, (3, 3), lambda a, b: (np.ones(a) @ np.ones(b)).shape),
        (ops.reshape, (2, 2), lambda x, shape: np.ones(x).reshape(shape).shape),
        (ops.broadcast_to, (2, 2), lambda x, shape: np.broadcast_to(np.ones(x), shape).shape),
        (ops.window, (2, 2, 2), window_shape),
        (ops.strided_slice, (1, 1, 1, 1), slice_shape),
    ],
    ids=lambda given: getattr(given, "name", ""),
)
def test_the_answer_is_right_for_every_value_of_its_symbols(op, ranks, oracle):
    """The conditions hold exactly where NumPy accepts the call, and there the shape is NumPy's."""
    rng, valid = random.Random(0), 0
    words = {"where": lambda test, a, b: a if test else b, "maximum": max, "minimum": min}
    for _ in range(40):
        shapes = [rng.choices(["n", "m", "n", "m", "n+1", "2*m", "0", "1", "2", "3"], k=rank) for rank in ranks]
        try:
            found = opsem.shape(op, *shapes)
            conditions = [condition.rpartition(" (")[0] for condition in found.conditions]
        except opsem.SpecError:
            found, conditions = None, ["False"]
        for n, m in itertools.product(range(4), repeat=2):
            names = {**words, "n": n, "m": m}
            try:
                expected = oracle(*[tuple(eval(size, names) for size in shape) for shape in shapes])
            except ValueError:
                expected = None
            assert all(eval(condition, names) for condition in conditions) == (expected is not None), (shapes, n, m)
            if expected is not None:
                assert tuple(eval(str(size), names) for size in found) == expected, (shapes, n, m)
                valid += 1
    assert valid > 20
