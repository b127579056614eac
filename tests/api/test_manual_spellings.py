import inspect
from functools import partial

import numpy as np
import pytest

import opsem
from opsem.differential.bindings import LIBRARIES
from opsem.manual import names, spellings, worked
from opsem.manual.blocks import markdown
from opsem.manual.contents import _elsewhere
from opsem.manual.idioms import IDIOMS

OPERATORS = {name: each for name, each in names.catalogue().items() if each.noun == "operator"}


def constant(value):
    """An ONNX node's input. `_run` makes int64 of all that is not an array."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray) or array.size == 0 or array.dtype.kind == "i":
        return value
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def scope_of(library):
    """The names that the spellings of a library may use."""
    binding = pytest.importorskip(f"opsem.differential.bindings.{library}")
    if library != "onnxruntime":
        return {name: each for name, each in vars(binding).items() if inspect.ismodule(each)}

    def node(name, *inputs, **attributes):
        return binding._run(name, *map(constant, inputs), **attributes)

    return {each.name: partial(node, each.name) for each in pytest.importorskip("onnx").defs.get_all_schemas()}


def as_shown(name, library):
    """A function whose body is the lines on the page."""
    parameters = [each.name for each in OPERATORS[name].parameters if not each.keyword_only]
    *steps, result = dict(zip(LIBRARIES, spellings.spellings(name, parameters), strict=True))[library].code
    if any("scipy" in line for line in steps):
        pytest.importorskip("scipy")
    scope = scope_of(library)
    exec("\n    ".join([f"def kernel({', '.join(parameters)}):", *steps, f"return {result}"]), scope)
    return scope["kernel"]


def written_for(*libraries):
    return [(name, library) for (name, library), idiom in IDIOMS.items() if idiom and library in libraries]


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_binding_has_its_spelling(library):
    kernels = pytest.importorskip(f"opsem.differential.bindings.{library}").KERNELS
    assert spellings._kernels(library).keys() == kernels.keys()


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_table_of_idioms_lists_just_the_operators_with_no_binding(library):
    assert {name for name, each in IDIOMS if each == library} == OPERATORS.keys() - spellings._kernels(library).keys()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "library"), written_for("numpy", "torch", "onnxruntime"))
def test_an_idiom_agrees_with_the_reference(name, library):
    idiom, arrays = IDIOMS[name, library], "torch" if library == "torch" else "numpy"
    assert bool(idiom.options) == bool(idiom.narrowing)
    small = {"effort": "quick", "max_size": 6, "layouts": "contiguous", "save": None}
    assert opsem.check(OPERATORS[name], as_shown(name, library), library=arrays, **small, **idiom.options).ok


@pytest.mark.parametrize(("name", "library"), written_for("jax"))
def test_a_jax_idiom_gives_the_example_on_its_page(name, library):
    """JAX compiles each step for each shape, so a check would take seconds for every idiom."""
    jax = pytest.importorskip("jax")
    example = worked.example(OPERATORS[name])
    arguments = jax.tree.map(lambda x: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x, example.arguments)
    results = jax.tree.leaves(as_shown(name, library)(**arguments))
    for actual, expected in zip(results, example.results.values(), strict=True):
        assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("library", ["numpy", "onnxruntime"])
@pytest.mark.parametrize("name", ["tile", "window", "exp", "concat"])
def test_a_binding_runs_as_it_is_shown(name, library):
    example = worked.example(OPERATORS[name])
    np.testing.assert_allclose(as_shown(name, library)(**example.arguments), example.results["out"])


def test_a_page_states_a_narrowing_and_a_lack():
    page = "\n".join(map(markdown, _elsewhere("batch_bucket_one_hot", OPERATORS["batch_bucket_one_hot"])))
    assert "PyTorch (x needs a column, and must hold no NaN):" in page
    assert "ONNX has no short way to write it." in page
