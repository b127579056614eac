import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import opsem
from opsem import ops
from opsem.manual import caffe2, folder, names, pictures, site, worked
from opsem.manual.blocks import markdown
from opsem.manual.costs import cost
from opsem.manual.description import describe, stated
from opsem.manual.operator_page import operator_page
from opsem.reference.calls import Call
from opsem.spec import Indices, Tensor, count, operator, recurse, require, sum_over, tensor
from opsem.spec.display.docstrings import docstring
from opsem.spec.theory import trees

OPERATORS = {name: each for name, each in names.catalogue().items() if each.noun == "operator"}
MINE = """
@operator
def halved(x: Tensor) -> Tensor:
    return x / 2

@operator
def outside(x: Indices) -> Tensor:
    (n,) = x.dims(1)
    return tensor([1], lambda i: x[n])

@theorem
def halving_does_nothing(x: Tensor) -> Bool:
    require(x.rank == 1)
    return halved(x) == x
"""


@operator
def distances(x: Tensor) -> Tensor:
    n, d = x.dims(2)
    return tensor([n, n], lambda i: sum_over(d, lambda k: abs(x[i[0], k] - x[i[1], k])))


@operator
def ranks(keys: Indices) -> Tensor:
    (n,) = keys.dims(1)
    return tensor([n], lambda i: count(n, lambda k: keys[k] < keys[i]))


@operator
def horner(c: Tensor, x: Tensor) -> Tensor:
    (n,) = c.dims(1)
    return tensor(x.shape, lambda i: recurse(n, 0.0, lambda k, so_far: so_far * x[i] + c[k]))


@operator
def smoothed(x: Tensor) -> Tensor:
    return tensor(x.dims(1), lambda i: recurse(i[0] + 1, 0.0, lambda k, so_far: so_far / 2 + x[k]))


@operator
def wide(x: Tensor) -> Tensor:
    require(x.shape == [64, 4096])
    return x


M, V, K = np.ones((2, 2)), np.ones(2), np.array([0, 1])


@pytest.mark.parametrize(
    ("call", "time", "memory"),
    [
        ((ops.matmul, M, M), "|out| * a.shape[1]", "|out|"),
        ((ops.sum_axis, M, 0), "|x|", "|out|"),
        ((ops.softmax, M, 0), "|out|", "|out|"),
        ((ops.cumsum, M, 0), "|out|", "|out|"),
        ((ops.tree_sum, V), "|x|", "|x|"),
        ((ops.partition, K, M, 2), "|parts| + |keys|", "|parts|"),
        ((ops.attention, M, M, M, True), "|q| * k.shape[0] + |out| * k.shape[0]", "|out| + k.shape[0] * q.shape[0]"),
        ((distances, M), "|out| * x.shape[1]", "|out|"),
        ((ranks, K), "|out|", "|out|"),
        ((smoothed, V), "|out|", "|out|"),
        ((horner, V, M), "|out| * c.shape[0]", "|out|"),
    ],
    ids=lambda value: value[0].name if isinstance(value, tuple) else "",
)
def test_costs_come_from_the_term(call, time, memory):
    found = cost(Call(*call))
    assert {*found.time.split(" + ")} == {*time.split(" + ")}
    assert found.memory == memory
    assert found.sorts == (call[0] in (ops.partition, ranks))


@pytest.mark.parametrize(
    ("op", "sources"),
    [
        (ops.tile, lambda a, i, j: {("x", (i % a["x"].shape[0], j % a["x"].shape[1]))}),
        (ops.mv, lambda a, i: {cell for k in range(len(a["x"])) for cell in (("w", (i, k)), ("x", (k,)))}),
        (ops.relu, lambda a, i, j: {("x", (i, j))}),
        (ops.gather_rows, lambda a, i, j: {("x", (a["rows"][i], j)), ("rows", (i,))}),
        (
            ops.max_axis,
            lambda a, i: {("x", (i, k) if a["axis"] % 2 else (k, i)) for k in range(a["x"].shape[a["axis"]])},
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_picture_shows_what_feeds_each_cell(op, sources):
    example = worked.example(op)
    assert np.array_equal(example.results["out"], opsem.evaluate(op, **example.arguments))
    fed = worked.feeds(example)
    assert len(fed) == example.results["out"].size >= 2
    assert {cell: set(found) for cell, found in fed.items()} == {c: sources(example.arguments, *c[1]) for c in fed}
    drawn = ElementTree.fromstring(pictures.cells(example)).findall(".//{*}path[@class='feed line']")
    assert [path.get("d").count("L") for path in drawn] == [len(found) for found in fed.values()]


def test_a_cost_names_a_loop_whose_bound_is_long():
    found = cost(worked.example(ops.varlen_attention).call)
    assert found.letters
    assert len(found.time) < 200


def test_a_large_example_is_given_by_its_shapes():
    page = markdown(operator_page(describe(wide), wide, []), {})
    assert "out.shape = (64, 4096)" in page
    assert "pictures/" not in page


def test_a_tree_is_drawn_from_its_definition():
    def depths(definition):
        return [node.get("cy") for node in ElementTree.fromstring(pictures.tree(definition)[1]).findall("{*}circle")]

    assert (len(depths(trees.tree)), len(set(depths(trees.tree)))) == (6, 3)
    assert (len(depths(trees.left_to_right)), len(set(depths(trees.left_to_right)))) == (6, 6)


def test_every_operator_says_what_it_is_for_and_caffe2s_names_lead_to_operators():
    assert [name for name, each in OPERATORS.items() if "\n\n" not in each.doc] == []
    assert {name for meanings in caffe2._NAMES.values() for group in meanings for name in group} <= OPERATORS.keys()
    assert {name for does, _ in caffe2._NAMES.values() for name in does} == caffe2._DIFFERENCES.keys()


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_explains_its_inputs_and_outputs_and_has_an_example(name):
    """spec/operators/tile.py shows how."""
    sections = docstring(OPERATORS[name])
    assert [*sections.inputs] == [parameter.name for parameter in OPERATORS[name].parameters]
    assert len(sections.outputs) == len(OPERATORS[name].trace().results)
    opsem.evaluate(OPERATORS[name], **sections.example)


def test_a_page_has_what_a_porter_needs_in_order():
    op = ops.lengths_partition
    page = markdown(operator_page(describe(op), op, []), {})
    titles = re.findall("(?m)^## (.*)", page)
    assert titles[:7] == ["Inputs", "Outputs", "Requirements", "Formula", "Example", "In other libraries", "Gradient"]
    assert titles[-1] == "Proof"
    assert page.partition("## Proof\n\n")[2].startswith("<details><summary>lengths_partition. Status: proved")
    for part in ("| counts | for each shard, how many", "counts[k].shape = [lengths.shape[0]]", "2. there is a shard"):
        assert part in page
    assert "never negative" in page.partition("## Formula")[2].partition("## Example")[0]


def test_a_picture_has_the_numbers_of_the_example_whole():
    example = worked.run(ops.identity, {"x": np.array([-0.009174, 12345.0, 0.5])})
    texts = [text.text for text in ElementTree.fromstring(pictures.cells(example)).findall("{*}text")]
    assert texts[2:5] == ["-0.009174", "12345", "0.5"]


def test_every_formula_is_typeset_whole():
    signs = {"where", "and", "or", "not", "if", "sqrt", "abs", "inf"}
    for definition in (*names.catalogue().values(), *names.theory().values(), *names.theorems().values()):
        for line in stated(definition).formulas:
            tree = ElementTree.fromstring(site.typeset(line, dict.fromkeys(line.calls.values(), "there")))
            shown = "".join(tree.itertext())
            assert "\\" not in shown, line
            assert [word for word in re.findall(r"[a-z_]{2,}", line) if word not in shown and word not in signs] == []
            assert {link.text for link in tree.iter("a")} == line.calls.keys()


def test_a_sum_is_bracketed_before_another_term():
    (line,) = stated(names.built_in("sequence_at")).formulas
    assert line.latex.endswith(r"\right)-1")


def test_a_notebook_shows_the_formula():
    assert r"\mathrm{out}[i]=\sum\limits_{k<w.\mathrm{shape}[1]} w[i,k]\cdot x[k]" in ops.mv._repr_latex_()
    assert r"\frac{\mathrm{exp}" in ops.softmax._repr_latex_()
    assert r"\text{claims}" in names.theorems()["flip_concat"]._repr_latex_()


def test_without_sphinx_the_markdown_is_still_written(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(site, "can_build", lambda: False)
    write("mine.py", MINE)
    refused = cli("docs", "mine.py", "--site")
    assert (refused.exit_code, 'pip install ".[docs]"' in refused.stderr) == (2, True)
    assert cli("docs", "mine.py", "--out", "mine.py/site").exit_code == 2
    result = cli("docs", "mine.py", "--out", ".")
    assert (result.exit_code, 'pip install ".[docs]"' in result.stderr) == (0, True)
    assert "Status: refuted." in (tmp_path / "halved.md").read_text("utf-8").partition("## Theorems")[2]
    assert "there is no example" in (tmp_path / "outside.md").read_text("utf-8")
    assert "time:   O(|out|)" in (tmp_path / "halved.md").read_text("utf-8")
    (tmp_path / "pictures/halved.svg").unlink()
    assert json.loads(cli("docs", "mine.py", "--out", ".", "--check", "--json").stdout)["stale"] == [
        str(Path("pictures/halved.svg"))
    ]


def test_a_site_replaces_only_its_own_untouched_files(tmp_path):
    def build(**files):
        folder.apply(folder.site_changes(tmp_path, files, "mine"))
        return {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}

    build(index=b"1", gone=b"1", edited=b"1")
    (tmp_path / "edited").write_bytes(b"mine")
    with pytest.raises(FileExistsError, match="edited"):
        build(index=b"2", edited=b"2")
    assert build(index=b"2") == {"index": b"2", "edited": b"mine"}
