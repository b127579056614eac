import json
import os
import subprocess
import sys

import pytest

from opsem import ops
from opsem.manual import names

GOOD = """
@operator
def double(x: Tensor) -> Tensor:
    return x * 2
"""

MIXED = (
    GOOD
    + """
from opsem.ops import tile
print("chatter")

@gradient(double)
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * 3

@theorem
def _(n: Int) -> Bool:
    return n + 0 == n

def below(bound):
    @theorem
    def law(n: Nat) -> Bool:
        return n % 4 < bound
    return law

laws = [below(4), below(3)]
"""
)


def statuses(result):
    return {entry["name"]: entry["status"] for entry in json.loads(result.stdout)["theorems"]}


@pytest.mark.parametrize("arguments", [["--help"], ["shape", "add", "n", "1"], ["show", "numel"]])
def test_quick_commands_load_no_heavy_library(arguments):
    script = (
        "import sys; from opsem.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'z3', 'sympy', 'numpy', 'numba', 'torch', 'jax'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True).stdout


def test_every_verb_has_help(cli):
    verbs = [line.split()[0] for line in cli("--help").output.partition("Commands:\n")[2].splitlines()]
    assert {"list", "show", "shape", "prove", "check", "replay", "docs"} <= set(verbs)
    for verb in verbs:
        assert f" {verb} " in cli(verb, "--help").output


def test_a_crash_is_not_a_finding(cli, monkeypatch):
    monkeypatch.setattr("opsem.cli.prove.prove", lambda *_, **__: 1 / 0)
    result = cli("prove", "tile")
    assert (result.exit_code, result.stdout) == (3, "")
    assert "ZeroDivisionError" in result.stderr


def test_list(cli, write):
    listed = json.loads(cli("list", "--json").stdout)
    assert {entry["name"] for entry in listed["operators"] + listed["gradients"]} == set(ops.__all__)
    assert {"numel", "shapes.pad"} <= {entry["name"] for entry in listed["definitions"]}
    assert listed["theorems"]
    write("mine.py", GOOD)
    assert cli("list", "mine.py").output == "Operators\n  double\n"


def test_prove_by_name(cli):
    result = cli("prove", "tile", "tile_grad", "--json")
    assert (result.exit_code, statuses(result)) == (0, {"tile": "proved", "tile_grad": "proved"})
    assert all(entry["scope"] == "all" and entry["seconds"] >= 0 for entry in json.loads(result.stdout)["theorems"])
    assert "2 of 2 proved" in cli("prove", "tile", "mv").output


def test_prove_without_names_takes_the_catalogue_and_the_library(cli, monkeypatch):
    first = next(iter(names.theorems().items()))
    monkeypatch.setattr(names, "catalogue", lambda: {"mv": ops.mv})
    monkeypatch.setattr(names, "theorems", lambda: dict([first]))
    assert statuses(cli("prove", "--json")) == {"mv": "proved", first[0]: "proved"}


def test_a_terminal_gets_a_progress_bar_and_json_stays_clean():
    leader, follower = pytest.importorskip("pty").openpty()
    call = [sys.executable, "-m", "opsem.cli", "prove", "mv", "dot", "--json"]
    result = subprocess.run(call, stdout=subprocess.PIPE, stderr=follower, env={**os.environ, "TERM": "xterm"})
    os.close(follower)
    with open(leader, "rb", buffering=0) as terminal:
        assert b"Proving" in terminal.read(4096)
    assert statuses(result) == {"mv": "proved", "dot": "proved"}


def test_prove_misses_nothing_that_a_file_defines(cli, write):
    write("mine.py", MIXED)
    result = cli("prove", "mine.py", "--json")
    assert result.exit_code == 1
    assert statuses(result) == {
        "double": "proved",
        "double.gradient": "refuted",
        "_": "proved",
        "laws[0]": "proved",
        "laws[1]": "refuted",
    }
    refuted = next(entry for entry in json.loads(result.stdout)["theorems"] if entry["name"] == "laws[1]")
    assert refuted["counterexample"]["n"] % 4 == 3
    assert refuted["conclusion"] in cli("prove", "mine.py").stdout


def test_two_definitions_of_one_name_are_both_proved(cli, write):
    write("good.py", GOOD)
    write("bad.py", GOOD.replace("x * 2", "x[0]"))
    result = cli("prove", "bad.py", "good.py", "--json")
    assert (result.exit_code, list(statuses(result).values())) == (1, ["refuted", "proved"])


@pytest.mark.parametrize(
    "target",
    ["mine", "mine:double", "mine.py:double_grad", "./a b/my-ops.py", "lib/operator.py", "pkg/user.py", "pkg.user"],
)
def test_the_ways_to_name_a_users_definition(cli, write, target):
    for name in ["mine.py", "a b/my-ops.py", "lib/operator.py", "pkg/base.py"]:
        write(name, GOOD)
    write("pkg/__init__.py", "")
    write(
        "pkg/user.py",
        "from .base import double\n" + GOOD.replace("def double", "def again").replace("x * 2", "double(x)"),
    )
    result = cli("prove", target, "--json")
    assert (result.exit_code, list(statuses(result).values())) == (0, ["proved"])


def test_a_file_with_a_byte_order_mark_and_windows_line_ends(cli, write):
    path = write("mine.py", GOOD)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("prove", "mine.py").exit_code == 0


def test_smtlib(cli, tmp_path):
    assert cli("prove", "tile", "--smtlib", "out/queries").exit_code == 0
    queries = list((tmp_path / "out/queries").iterdir())
    assert queries
    assert all("(check-sat)" in query.read_text("utf-8") for query in queries)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (GOOD.replace("x * 2", "x if x.rank > 0 else -x"), "mine.py:4: Python's if"),
        (GOOD.replace("x * 2", "tensor(x.shape,\n lambda i: x[j])"), "mine.py:5: NameError: name 'j' is not defined"),
        (GOOD.replace("return x * 2", "pass"), "mine.py:2: double returns nothing"),
        (GOOD.replace("x: Tensor", "x"), "mine.py:2: parameter x of double needs one annotation"),
        (GOOD.replace("x * 2", "x *"), "mine.py:4: SyntaxError"),
        ("import absent_library", "mine.py:2: ModuleNotFoundError: No module named 'absent_library'"),
        ("raise SystemExit(0)", "mine.py:2: it exits"),
    ],
)
@pytest.mark.parametrize("call", [["prove", "mine.py"], ["show", "mine:double"], ["docs", "mine.py"]])
def test_an_error_in_a_users_file_is_given_with_its_line(cli, write, source, said, call):
    write("mine.py", source)
    result = cli(*call, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"Error: {said}")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (["proov"], "did you mean prove?"),
        (["prove", "tile", "tilee"], "did you mean tile?"),
        (["prove", "mine.py:doubel"], "did you mean double?"),
        (["prove", "mien.py"], "there is no file mien.py; did you mean mine.py?"),
        (["prove", "absent:double"], "there is no module 'absent'"),
        (["prove", "empty.py"], "there is nothing to prove"),
        (["prove", "numel"], "there is nothing to prove"),
        (["prove", "mine.py:tensor"], "is a function, not an @operator"),
        (["prove", "tile", "--smtlib", "mine.py/queries"], "mine.py"),
        (["show", "mine.py"], "mine.py:my_operator"),
        (["docs", "empty.py"], "defines no @operator"),
    ],
)
def test_wrong_calls(cli, write, call, said):
    write("mine.py", GOOD)
    write("empty.py", "from opsem.ops import tile")
    result = cli(*call)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


@pytest.mark.parametrize(("theirs", "ours"), [("sum_axis_bwd", "sum_axis_grad"), ("IMap", "strided"), ("Sum", "tree")])
def test_show_knows_the_names_of_bendtorch(cli, theirs, ours):
    result = cli("show", theirs)
    assert result.exit_code == 0
    assert result.output.startswith(f"{ours}(")
