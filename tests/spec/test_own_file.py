"""An operator, a gradient and a theorem, written in a user's own file, are the equals of built-in ones."""

import runpy
from collections.abc import Callable
from typing import Literal

import numpy as np
import pytest

import opsem
from opsem.spec import Real, Tensor, maximum, minimum, operator, tensor

SOURCE = '''
from opsem.spec import Bool, Indices, Int, Shape, Tensor, gradient, operator, require, sum_over, tensor, theorem, where

@operator
def tile(x: Tensor, reps: Shape) -> Tensor:
    """Repeat x along every axis."""
    require(reps.len == x.rank, "one count for each axis")
    return tensor(x.shape * reps, lambda i: x[i % x.shape])

@gradient(tile)
def tile_grad(dy: Tensor, x: Tensor, reps: Shape) -> Tensor:
    return tensor(x.shape, lambda j: sum_over(reps, lambda t: dy[t * x.shape + j]))

@operator
def mv(w: Tensor, x: Tensor) -> Tensor:
    """The matrix w applied to the vector x."""
    m, n = w.dims(2)
    require(x.shape == [n], "one element for each column")
    return tensor([m], lambda i: sum_over([n], lambda k: w[i[0], k[0]] * x[k[0]]))

@theorem
def tile_twice(x: Tensor, a: Shape, b: Shape) -> Bool:
    require((a.len == x.rank) & (b.len == x.rank), "ranks agree")
    return tile(tile(x, a), b) == tile(x, a * b)
'''


@pytest.fixture(scope="module", params=["", "from __future__ import annotations"], ids=["plain", "postponed"])
def own(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("user") / "mine.py"
    path.write_text(request.param + SOURCE)
    return runpy.run_path(str(path))


def test_they_run(own):
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(opsem.evaluate(own["tile"], x, (2, 3)), np.tile(x, (2, 3)))
    np.testing.assert_array_equal(opsem.evaluate(own["tile_grad"], np.tile(x, (2, 3)), x, (2, 3)), 6 * x)
    np.testing.assert_array_equal(opsem.evaluate(own["mv"], x, x[1]), x @ x[1])
    with pytest.raises(opsem.SpecError, match="one element for each column"):
        opsem.evaluate(own["mv"], x, x[:, 0])


@pytest.mark.parametrize("name", ["tile", "tile_grad", "mv", "tile_twice"])
def test_they_are_proved(own, name):
    proof = opsem.prove(own[name])
    assert (proof.status, proof.scope) == ("proved", "all")


def test_they_have_shapes(own):
    assert opsem.shape(own["tile"], ("n", 3), (1, 2)) == ("n", 6)
    assert opsem.shape(own["mv"].gradient, ("m",), ("m", "n"), ("n",)) == (("m", "n"), ("n",))


def test_a_gradient_inherits_requirements_and_a_theorem_does_not(own):
    def labels(name):
        return [needed.label for needed in own[name].trace().requirements if not needed.implicit]

    assert own["tile"].gradient is own["tile_grad"]
    assert labels("tile_grad") == ["one count for each axis", "dy has the shape of tile's result"]
    assert labels("mv") == ["w has rank 2", "one element for each column"]
    assert labels("tile_twice") == ["ranks agree"]


def test_annotations_may_be_named_by_type_statements():
    type Side = Literal["low", "high"]
    type Limit = Real | None
    type Map = Callable[[Real], Real]

    @operator
    def clipped(x: Tensor, f: Map, side: Side, limit: Limit) -> Tensor:
        clip = maximum if side == "low" else minimum
        return tensor(x.shape, lambda i: f(x[i]) if limit is None else clip(f(x[i]), limit))

    x = np.array([-2.0, 3.0])
    assert opsem.evaluate(clipped, x, lambda v: -v, "low", 0.0).tolist() == [2, 0]
    assert opsem.evaluate(clipped, x, lambda v: -v, "high", None).tolist() == [2, -3]
