"""The spellings that are no library's own kernel. tests/differential/test_libraries.py checks those that are."""

import inspect

import numpy as np
import pytest

import opsem
from opsem.differential.bindings import LIBRARIES, function_for
from opsem.differential.bindings.spellings import SPELLINGS, Kernel
from opsem.manual import names, worked
from opsem.manual.blocks import markdown
from opsem.manual.operator_page import spellings

OPERATORS = {name: each for name, each in names.catalogue().items() if each.noun == "operator"}


def as_shown(name, library):
    pytest.importorskip(library)
    if "scipy" in SPELLINGS[name, library].code:
        pytest.importorskip("scipy")
    return function_for(name, library)


def idioms(*libraries):
    return [key for key, each in SPELLINGS.items() if each and not isinstance(each, Kernel) and key[1] in libraries]


def test_the_table_has_every_operator_in_every_library():
    assert SPELLINGS.keys() == {(name, library) for name in OPERATORS for library in LIBRARIES}
    assert all(bool(each.options) == bool(each.narrowing) for each in SPELLINGS.values() if each)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "library"), idioms("numpy", "torch", "onnxruntime"))
def test_an_idiom_agrees_with_the_reference(name, library):
    options = {"effort": "quick", "max_size": 6, "layouts": "contiguous", **SPELLINGS[name, library].options}
    kernel = as_shown(name, library)
    assert opsem.check(OPERATORS[name], kernel, library=LIBRARIES[library].arrays, save=None, **options).ok


@pytest.mark.parametrize(("name", "library"), idioms("jax"))
def test_a_jax_idiom_gives_the_example_on_its_page(name, library):
    """JAX compiles each step for each shape, so a check would take seconds for every idiom."""
    jax = pytest.importorskip("jax")
    example = worked.example(OPERATORS[name])
    if not example.arguments.keys() <= inspect.signature(as_shown(name, library)).parameters.keys():
        example = worked.least_dull(OPERATORS[name])  # which leaves the options at their defaults
    arguments = jax.tree.map(lambda x: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x, example.arguments)
    results = jax.tree.leaves(as_shown(name, library)(**arguments))
    for actual, expected in zip(results, example.results.values(), strict=True):
        assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_spelling_takes_the_options_that_it_mentions():
    torch = pytest.importorskip("torch")
    logits, labels = torch.zeros(3, 2), torch.tensor([0, 1, 1])
    loss = function_for("cross_entropy", "torch")(logits, labels, ignore_index=0, reduction="sum")
    assert loss.item() == pytest.approx(2 * np.log(2))


def test_a_page_states_a_narrowing_and_a_lack():
    page = markdown(spellings(OPERATORS["batch_bucket_one_hot"]), {})
    assert "PyTorch (x needs a column, and must hold no NaN):" in page
    assert "ONNX has no short way to write it." in page
    assert "import torch\n" in page
    assert "NumPy (for scale=None, align='start'):" in markdown(spellings(OPERATORS["attention"]), {})
