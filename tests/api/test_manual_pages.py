import json
import re
import shutil
from html.parser import HTMLParser
from os import environ
from pathlib import Path
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest

import opsem
from opsem import ops
from opsem.manual import caffe2, folder, names, pictures, site, worked
from opsem.manual.blocks import markdown
from opsem.manual.contents import operator_page
from opsem.manual.costs import cost
from opsem.manual.description import describe
from opsem.reference.calls import Call
from opsem.spec import Indices, Tensor, count, operator, recurse, require, sum_over, tensor
from opsem.spec.display.docstrings import docstring
from opsem.spec.display.statements import statement
from opsem.spec.theory import trees

OPERATORS = {name: each for name, each in names.catalogue().items() if each.noun == "operator"}
SCRIPT = "<script>window.ran = 1</script> <img src=x onerror='window.ran = 1'> [a](javascript:ran=1)"
MINE = f'''
from typing import Literal
from opsem import ops

@operator
def scaled(x: Tensor, by: Literal[{SCRIPT!r}, "}}\\\\href{{x}}{{y}}"] = {SCRIPT!r}) -> Tensor:
    """{SCRIPT}

    % kept
    ```{{raw}} html
    {SCRIPT}
    ```
    """
    require(x.rank >= 1, {SCRIPT + chr(10) * 2 + SCRIPT!r})
    return x / 2

@operator
def fused(x: Tensor, y: Tensor) -> Tensor:
    """A zebra of a sum."""
    return scaled(ops.add(x, y))

@operator
def outside(x: Indices) -> Tensor:
    (n,) = x.dims(1)
    return tensor([1], lambda i: x[n])

@theorem
def scaling_does_nothing(x: Tensor) -> Bool:
    require(x.rank == 1)
    return scaled(x) == x
'''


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
        ((ops.partition, K, M, 2), "|out| + |keys|", "|out|"),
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


def test_a_large_example_is_given_by_its_shapes():
    page = "\n".join(map(markdown, operator_page(describe(wide), wide, [], [])))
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


def test_every_formula_is_typeset_whole():
    pytest.importorskip("latex2mathml")
    for definition in (*names.catalogue().values(), *names.theory().values(), *names.theorems().values()):
        common, (case, *_), _ = statement(definition)
        for line in (*[needed.condition for needed in common.requirements], *case.formula, *case.abbreviations):
            shown = "".join(ElementTree.fromstring(site.mathml(line)).itertext())
            assert "\\" not in shown, line
            words = set(re.findall(r"[a-z_]{2,}", line)) - {"where", "and", "or", "not", "if", "sqrt", "abs", "inf"}
            assert [word for word in words if word not in shown] == [], line


def test_a_notebook_shows_the_formula():
    assert r"\mathrm{out}[i] = \sum\limits_{k < w.\mathrm{shape}[1]} w[i, k] \cdot  x[k]" in ops.mv._repr_latex_()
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
    assert "Status: refuted." in (tmp_path / "scaled.md").read_text("utf-8").partition("## Theorems")[2]
    assert "there is no example" in (tmp_path / "outside.md").read_text("utf-8")
    assert "time:   O(|out|)" in (tmp_path / "fused.md").read_text("utf-8")
    (tmp_path / "pictures/fused.svg").unlink()
    assert json.loads(cli("docs", "mine.py", "--out", ".", "--check", "--json").stdout)["stale"] == [
        str(Path("pictures/fused.svg"))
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


class Links(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.ids, self.targets = {""}, set()
        self.feed(page.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.ids |= {value for name, value in attrs if name == "id"}
        self.targets |= {value for name, value in attrs if name in ("href", "src")}


def broken_links(root):
    pages = {page: Links(page) for page in root.rglob("*.html")}
    for page, links in pages.items():
        for link in map(urlsplit, links.targets):
            target = (page.parent / unquote(link.path)).resolve() if link.path else page
            is_there = unquote(link.fragment) in pages[target].ids if target in pages else target.is_file()
            if link.scheme != "https" and not is_there:
                yield target.relative_to(root).as_posix(), link.fragment


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::DeprecationWarning")
def test_the_site_in_a_browser(cli, write, tmp_path, monkeypatch):
    pytest.importorskip("sphinx")
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which(environ.get("OPSEM_BROWSER", "chromium"))):
        pytest.skip("chromium is not on PATH, and OPSEM_BROWSER names no other browser")
    write("mine.py", MINE)
    assert cli("docs", "mine.py", "--out", "mine").exit_code == 0
    # A few of the built-in definitions, since all of them take minutes to prove.
    few = {name: OPERATORS[name] for name in ("tile", "softmax", "tree_sum")}
    theory = {name: each for name, each in names.theory().items() if each.function.__module__ == trees.__name__}
    law = names.theorems()["numel_pair"]
    monkeypatch.setattr(names, "catalogue", lambda: few)
    monkeypatch.setattr(names, "theory", lambda: theory)
    monkeypatch.setattr(names, "theorems", lambda: {law.name: law})
    assert cli("docs", "--out", "built_in").exit_code == 0
    left_out = {(f"operators/{name}.md", "") for name in OPERATORS if name not in few}
    assert set(broken_links(tmp_path / "mine")) == set()
    assert set(broken_links(tmp_path / "built_in")) - left_out == set()

    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page, trouble = driver.chromium.launch(executable_path=chromium, args=flags).new_page(offline=True), []
        page.on("pageerror", trouble.append)
        page.on("requestfailed", trouble.append)

        page.goto((tmp_path / "built_in/operators/softmax.html").as_uri())
        above, below = (part.bounding_box() for part in page.locator("mfrac").first.locator("> *").all())
        assert above["y"] + above["height"] <= below["y"]
        assert "torch.softmax(x, axis)" in page.inner_text("article")
        cell = page.locator(".out").first
        assert not cell.locator(".box").is_visible()
        cell.locator("rect").hover()
        assert cell.locator(".box").is_visible()

        page.set_viewport_size({"width": 360, "height": 700})
        for name in ("index", "rounding", "operators/tile", "operators/softmax", "theory/trees"):
            page.goto((tmp_path / f"built_in/{name}.html").as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        assert page.locator(".picture circle").count() > 6

        for name in ("index", "operators/fused", "theory/theory", "operators/scaled"):
            page.goto((tmp_path / f"mine/{name}.html").as_uri())
            assert page.evaluate("window.ran") is None
            assert page.locator("article script, article img, article [href^='javascript'], math [href]").count() == 0
        assert all(text in page.inner_text("article") for text in (SCRIPT, "% kept", "```{raw} html"))

        page.goto((tmp_path / "mine/search.html").as_uri() + "?q=zebra")
        page.locator("ul.search a", has_text="fused").click()
        assert page.inner_text("h1").startswith("fused")
        assert trouble == []
