import json
import random
from fractions import Fraction

import pytest
from markdown_it import MarkdownIt

from opsem import ops
from opsem.manual import names
from opsem.manual.description import stated
from opsem.proofs.core.exact import Lazy, exact, listed, points
from opsem.spec import Tensor, operator, require, sum_over, tensor, where
from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.display.abbreviations import abbreviated
from opsem.spec.display.tidying import Tidier
from opsem.spec.sorts import INT
from opsem.spec.terms import substitute

DOUBLE = '''
@operator
def double(x: Tensor) -> Tensor:
    """Twice x."""
    return x * 2
'''


@operator
def overlap(x: Tensor, y: Tensor) -> Tensor:
    """Its sum runs over fewer positions than its result has, so the guard must stay."""
    (n,), (m,) = x.dims(1), y.dims(1)
    return tensor([n], lambda i: sum_over([m], lambda k: where(k == i, x[i] * y[k], 0)))


@operator
def cubical(x: Tensor) -> Tensor:
    require(x.shape == 2, "every size is 2")
    return sum_over(x.shape, lambda i: x[i])


# A tuple is the shape of a tensor, and a list is a Shape.
CALLS = [
    (ops.mtv, (2, 3), (2,)),
    (ops.outer, (2,), (3,)),
    (ops.dot, (3,), (3,)),
    (ops.frob, (2, 3), (2, 3)),
    (ops.mse, (2, 2), (2, 2)),
    (ops.div, (2, 1), (3,)),
    (ops.matmul, (2, 1, 2), (2, 3)),
    (ops.mean_axis, (2, 3), 0),
    (ops.max_axis, (2, 3), -1),
    (ops.gather_rows, (2, 2), (3,)),
    (ops.strided_slice, (5,), [1], [5], [2]),
    (ops.pad, (2,), [1], [0], [1], 7),
    (ops.tree_sum, (5,)),
    (overlap, (4,), (2,)),
    (overlap, (2,), (4,)),
    (cubical, (2, 2)),
]


def value_of(given, sort, rng):
    if isinstance(given, tuple):
        pick = (lambda: rng.randrange(2)) if sort.element is INT else (lambda: Fraction(rng.randint(1, 9)))
        return Lazy(given, {point: pick() for point in points(given)}.__getitem__)
    return listed(given) if isinstance(given, list) else given


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].name)
def test_tidying_and_naming_keep_the_meaning(call):
    op, *given = call
    rng = random.Random(0)
    assert differentiable_inputs(op.trace())
    for trace in (op.trace(), op.gradient.trace()):
        values = {v: value_of(g, v.sort, rng) for v, g in zip(trace.variables, given, strict=True)}
        tidier = Tidier(needed.condition for needed in trace.requirements)
        shown, named = abbreviated([tidier.tidy(result) for result in trace.results], [])
        for result, term in zip(trace.results, shown, strict=True):
            for name, meaning in reversed(named.items()):
                term = substitute(term, {name: meaning})
            expected, found = exact(result, values), exact(term, values)
            assert (found.extent, list(found)) == (expected.extent, list(expected))
        given = [expected.extent, *given]


@pytest.mark.parametrize(
    ("op", "lines"),
    [
        (ops.mv, ["out[i] = Σ(k < w.shape[1]) w[i, k] * x[k]"]),
        (ops.mean_axis, ["out.shape = remove(x.shape, a)"]),
        (ops.mv_grad, ["∂x.shape = [w.shape[1]]", "∂x = mtv(w, dy)"]),
        (ops.dot_grad, ["∂x[i] = dy[()] * y[i]"]),
        (ops.sum_axis, ["out[i] = Σ(k < x.shape[a]) x[insert(i, a, k)]", "a = from_front(axis, x.rank)"]),
        (
            ops.cross_entropy,
            ["out[()] = (Σ(k < logits.shape[0]) -log_softmax(logits, 1)[k, labels[k]]) / logits.shape[0]"],
        ),
    ],
)
def test_formulas_read_like_a_textbook(op, lines):
    case = stated(op)[0].cases[0]
    assert set(lines) <= {*case.formula, *case.abbreviations}


def test_show_gives_the_whole_definition(cli):
    result = cli("show", "tile")
    assert result.exit_code == 0
    for part in [
        "tile(x: Tensor, reps: Shape)",
        "Repeat x along every axis.",
        "one count for each axis: reps.len == x.rank",
        "out.shape = x.shape * reps",
        "out[i] = x[i % x.shape]",
        "∂x[i] = Σ(j < reps) dy[j * x.shape + i]",
    ]:
        assert part in result.output
    assert "dy has the shape of tile's result: dy.shape == x.shape * reps" in cli("show", "tile_grad").output
    assert result.output.count("Status: proved, for every size and rank.") == 2


def test_the_definitions_of_the_theory_show(cli):
    for name, definition in names.theory().items():
        if definition.noun == "operator" and name != "bmm":  # each of these would run the prover
            continue
        shown = json.loads(cli("show", name, "--json").stdout)
        assert (shown["name"], shown["doc"]) == (name, definition.doc)
        assert shown["cases"][0]["formula"]
    assert "shapes.pad" in cli("show", "bc_ok").output
    assert "s with ones in front" in cli("show", "shapes.pad").output
    assert names.built_in("pad") is ops.pad


def test_show_gives_the_real_status(cli, write):
    write(
        "mine.py",
        """
        @operator
        def shifted(x: Indices) -> Tensor:
            return tensor(x.shape, lambda i: x[i + 1])

        @theorem
        def smaller(a: Nat, b: Nat) -> Bool:
            require(b >= 1, "b is positive")
            return a % b < b
        """,
    )
    assert "Status: refuted." in cli("show", "mine.py:shifted").output
    shown = cli("show", "mine.py:smaller").output
    assert all(part in shown for part in ["b is positive: b >= 1", "a % b < b", "Status: proved"])


def test_docs_are_written_once_and_then_kept_up_to_date(cli, write, tmp_path):
    write("first/mine.py", DOUBLE + DOUBLE.replace("double", "gone"))
    write("second/mine.py", DOUBLE.replace("x * 2", "x + x"))
    assert cli("docs", "--no-site", "first/mine.py", "--out", "site", "--check").exit_code == 1
    assert not (tmp_path / "site").exists()
    assert cli("docs", "--no-site", "first/mine.py", "--out", "site").exit_code == 0
    assert "[double](double.md)" in (tmp_path / "site/README.md").read_text("utf-8")
    assert json.loads(cli("docs", "--no-site", "first/mine.py", "--out", "site", "--json").stdout)["changed"] == []
    assert cli("docs", "--no-site", "second/mine.py", "--out", "site", "--check").exit_code == 1

    (tmp_path / "site/notes.md").write_text("Mine.")
    assert cli("docs", "--no-site", "second/mine.py", "--out", "site").exit_code == 0
    assert sorted(path.name for path in (tmp_path / "site").iterdir()) == [
        "README.md",
        "double.md",
        "notes.md",
        "pictures",
    ]
    assert "out[i] = x[i] + x[i]" in (tmp_path / "site/double.md").read_text("utf-8")
    assert [path.name for path in (tmp_path / "site/pictures").iterdir()] == ["double.svg"]


@pytest.mark.parametrize("edit", [lambda page: "Mine.", lambda page: "A note.\n" + page, lambda page: page + "More."])
def test_docs_never_replace_a_users_text(cli, write, tmp_path, edit):
    write("mine.py", DOUBLE)
    cli("docs", "--no-site", "mine.py", "--out", ".")
    page = tmp_path / "double.md"
    page.write_text(text := edit(page.read_text("utf-8")), "utf-8")
    result = cli("docs", "--no-site", "mine.py", "--out", ".")
    assert (result.exit_code, page.read_text("utf-8")) == (2, text)
    assert "double.md" in result.stderr


def test_docs_of_one_file_leave_those_of_another(cli, write, tmp_path):
    write("mine.py", DOUBLE)
    write("other.py", DOUBLE.replace("double", "twice"))
    cli("docs", "--no-site", "mine.py")
    assert cli("docs", "--no-site", "other.py").exit_code == 2
    assert (tmp_path / "docs/operators/double.md").exists()


def test_a_users_text_stays_text(cli, write, tmp_path):
    doc = "# <b>a*b*c</b> | [bold]x[/] _y_ `z` &amp;\n\n1) one\n---\n\nArgs:\n- x: <b>"
    write("mine.py", DOUBLE.replace('"""Twice x."""', f"{doc!r}\n    require(x.rank >= 1, '```')"))
    assert doc in cli("show", "mine.py:double").output
    cli("docs", "--no-site", "mine.py", "--out", ".")
    page = MarkdownIt().render((tmp_path / "double.md").read_text("utf-8"))
    assert "<p># &lt;b&gt;a*b*c&lt;/b&gt; | [bold]x[/] _y_ `z` &amp;amp;</p>\n<p>1) one\n---</p>" in page
    assert "Args:\n- x: &lt;b&gt;\n</code>" in page
    assert "```: x.rank &gt;= 1\n</code>" in page
