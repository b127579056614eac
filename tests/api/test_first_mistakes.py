"""What a new user types gives the right result, or one line with the cause and the fix."""

import json
import subprocess
import sys

import numpy as np
import pytest

import opsem
from opsem import ops
from opsem.cli import values
from opsem.differential import UsageError
from opsem.spec import Tensor, operator, tensor

KERNELS = """
import numpy as np

def good(x, reps):
    return np.tile(x, reps)

def short(x):
    return x

number = 3
"""
CHECK = ["check", "tile", "k.py:good"]


@pytest.mark.parametrize("text", ["2x3", "2X3", "2 × 3", "2,3", "(2, 3)", "[2,3,]", "2 3", "torch.Size([2, 3])"])
def test_every_verb_reads_a_shape_alike(cli, text):
    assert cli("shape", "identity", text).output == "2,3\n"
    assert values.shapes([text, f"x={text}"]) == [[(2, 3)], {"x": (2, 3)}]
    assert values.sizes([f"x={text}"]) == {"x": [2, 3]}


def test_the_values_of_options():
    assert values.sizes(["q=...,64", "k=_x_x16 v=(None, 2)"]) == {"q": [..., 64], "k": [None, None, 16], "v": [None, 2]}
    fixed = values.fixed(["axis=-1", "reps=0x3", "low=-inf", "mode=xinf", "flag=true"])
    assert fixed == {"axis": -1, "reps": (0, 3), "low": -np.inf, "mode": "xinf", "flag": True}
    assert values.ranks(["1,2", "[3]"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (["evaluate", "tile"], "from Python, call opsem.evaluate"),
        (["show", "qqq"], "`opsem list` has the built-in ones"),
        (["prove", "k.good"], "write k:good"),
        (["prove", "wide.py"], "save it as UTF-8"),
        (["prove", "work.ipynb"], "is a notebook"),
        (["prove", "~nobody-at-all/k.py"], "there is no file"),
        (["prove", "tile", "--smtlib", "k.py/queries"], "choose another path"),
        (["docs", "k.py:good"], "a whole file, as in k.py"),
        (["shape", "sum_axis", "2x3", "axes=1"], "unexpected keyword argument 'axes'"),
        (["shape", "identity", "1," * 5000], "at most 64 axes"),
        (["shape", "identity", "+".join("n" * 30_000)], "expected an integer"),
        (["check", "k.py:good", "tile"], "`opsem check tile k.py:good`"),
        (["check", "tile", "k.py"], "as in k.py:name"),
        (["list", "."], "is a folder"),
        (["prove", "script.py"], '__name__ == "__main__"'),
        (["check", "tile", "k.py::good"], "with one colon"),
        (["check", "tile", "k.py:short"], "cannot be called as a kernel of tile(x, reps)"),
        ([*CHECK, "--library", "pytorch"], "did you mean torch?"),
        ([*CHECK, "--dtype", "flaot32"], "did you mean float32?"),
        ([*CHECK, "--shape", "2,", "3"], "put quotes round"),
        ([*CHECK, "--shape", "2x3x"], "write commas"),
        ([*CHECK, "--rank", "100"], "from 0 to 64"),
        ([*CHECK, "--min-size", "5", "--max-size", "2"], "min_size <= max_size"),
        ([*CHECK, "--requires", "k.py:number"], "it takes a function"),
        ([*CHECK, "--junit", "k.py/report.xml"], "cannot be written to"),
        (["check", "softmax", "k.py:good", "--fix", "axis=99"], "no arguments fit"),
    ],
    ids=lambda value: " ".join(value)[:50] if isinstance(value, list) else "",
)
def test_a_wrong_call_gets_one_line(cli, write, tmp_path, call, said):
    write("k.py", KERNELS)
    write("work.ipynb", "{}")
    write("script.py", "raise SystemExit")
    (tmp_path / "wide.py").write_text(KERNELS, "utf-16")
    result = cli(*call)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr.splitlines()[-1]


def test_a_file_as_windows_saves_it_in_a_folder_as_people_name_it(cli, write):
    path = write("my ops é/größe 2.PY", '@operator\ndef double(x: Tensor) -> Tensor:\n    "2 × x"\n    return x * 2\n')
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert json.loads(cli("show", f"{path}:double", "--json").stdout)["doc"] == "2 × x"
    assert cli("shape", "ops.tile", "2", "3").output == "6\n"


@pytest.mark.parametrize(
    "options", [{"shapes": "2x3"}, {"shapes": ["2x3"]}, {"ranks": "2"}, {"max_size": "2"}, {"timeout": None}]
)
def test_an_option_of_the_wrong_type_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        opsem.check(ops.tile, np.tile, **options)


def test_without_an_extra_only_the_call_fails():
    script = "import sys; sys.modules['numba'] = None; from opsem import *; print('imported'); compile(ops.tile)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert result.stderr.endswith('run pip install ".[compile]"\n')


def test_numpys_names_on_a_symbol():
    @operator
    def total(x: Tensor) -> Tensor:
        return x.sum()

    with pytest.raises(AttributeError, match=r"no 'sum'.*sum_over"):
        opsem.evaluate(total, [1.0])


def test_an_index_for_each_axis():
    @operator
    def copy(x: Tensor) -> Tensor:
        return tensor(x.dims(2), lambda i, j: x[i, j])

    with pytest.raises(opsem.DefinitionError, match="gets one index"):
        opsem.evaluate(copy, [[1.0]])


def chain(step, length):
    @operator
    def long(x: Tensor) -> Tensor:
        for _ in range(length):
            x = step(x)
        return x

    return long


def test_a_hundred_operators_that_each_read_their_input_thrice():
    long, x = chain(lambda x: ops.softmax(x, -1), 100), np.array([[0.0, 1.0, 2.0], [3.0, 3.0, -1.0]])
    expected = x
    for _ in range(100):
        expected = np.exp(expected) / np.exp(expected).sum(-1, keepdims=True)
    np.testing.assert_allclose(opsem.evaluate(long, x), expected, rtol=1e-6)
    assert opsem.shape(long, "n,3") == ("n", 3)


def test_opsem_leaves_the_interpreter_as_it_found_it():
    script = """
import gc, sys, threading, warnings
import numpy as np

def state():
    return sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold(), np.geterr(), threading.active_count()

before, filters = state(), warnings.filters[:]
import opsem.spec
from opsem import check, evaluate, ops, prove
assert (state(), warnings.filters) == (before, filters)
evaluate(ops.softmax, np.zeros((300, 300)), 0)
prove(ops.tile)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_formula_of_astronomical_length_is_cut_short():
    long = chain(lambda x: ops.add(x, x), 100)
    assert "…" in repr(long.trace().results[0])
    assert "add" in long._repr_latex_()


@pytest.mark.parametrize("step", [ops.identity, lambda x: x + 1])
def test_nesting_has_a_limit(step):
    with pytest.raises(opsem.DefinitionError, match="long is nested more than 1,500 levels deep"):
        opsem.evaluate(chain(step, 1_600), [1.0])


def test_a_scalar_formula_just_under_the_limit():
    @operator
    def horner(x: Tensor) -> Tensor:
        def entry(i):
            value = x[i]
            for _ in range(740):
                value = value * x[i] + 1
            return value

        return tensor(x.shape, entry)

    assert opsem.evaluate(horner, [1.0]).tolist() == [741]


def test_rank_has_a_limit():
    assert opsem.evaluate(ops.tile_grad, np.ones((4,) * 8), np.ones((2,) * 8), (2,) * 8).max() == 2**8
    with pytest.raises(opsem.SpecError, match="over 64 axes"):
        opsem.evaluate(ops.tile_grad, np.ones((1,) * 40), np.ones((1,) * 40), (1,) * 40)
