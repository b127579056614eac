import copy
import dataclasses
import json
from typing import Literal

import numpy as np
import pytest
from markdown_it import MarkdownIt

import opsem
from opsem import ops
from opsem.manual import names, worked
from opsem.manual.description import stated
from opsem.spec import Expr, Int, Tensor, definition, operator, require, setd, sum_over, tensor, theorem, where
from opsem.spec.adjoints import differentiable_inputs, holds_reals
from opsem.spec.display.abbreviations import abbreviated
from opsem.spec.display.inlining import unfolded
from opsem.spec.display.statements import tidied
from opsem.spec.operators import is_listed
from opsem.spec.sorts import INDEX
from opsem.spec.terms import Kind, apply, bind, node, substitute, subterms, variable, with_args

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


@operator
def last_if_any(x: Tensor) -> Tensor:
    """It may have rank 0, so its index has no last element to name."""
    return tensor(x.shape, lambda i: where(x.rank >= 1, x[setd(i, x.rank - 1, 0)], 0))


@operator
def blurred(x: Tensor) -> Tensor:
    (n,) = x.dims(1)
    for _ in range(30):
        x = (lambda y: tensor([n], lambda i: y[(i[0] + 1) % n] + y[(i[0] + 2) % n]))(x)
    return x


def rejoined(term):
    """A term of the language again: each tensor binds its index whole."""
    done = {}
    for part in subterms([term]):
        done[part] = new = with_args(part, tuple(done[arg] for arg in part.args))
        if new.kind is Kind.TENSOR:
            sorts = new.args[1].sort.parts[:-1]
            i, run = Expr(variable("i", INDEX)), [*sorts, INDEX].index(INDEX)
            behind = range(run + 1 - len(sorts), 0)
            parts = [*[i[k] for k in range(run)], i[run : i.len - len(behind)], *[i[k] for k in behind]][: len(sorts)]
            done[part] = node(Kind.TENSOR, new.args[0], bind([i.term], apply(new.args[1], *[p.term for p in parts])))
    return done[term]


def as_shown(definition, arguments):
    """A copy whose results are the terms that its page prints."""
    variant = definition.variant(arguments)
    trace = definition.trace(variant)
    _, results = tidied([needed for needed in trace.requirements if not needed.implicit], unfolded(trace.results))
    results, named = abbreviated(results, [])
    for name, meaning in reversed(named.items()):
        results = [substitute(result, {name: meaning}) for result in results]
    shown = copy.copy(definition)
    shown._traces = {variant: dataclasses.replace(trace, definition=shown, results=tuple(map(rejoined, results)))}
    return shown


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]


OPERATORS = [each for each in names.catalogue().values() if each.noun == "operator"]
CALLS = [
    *[(op, None) for op in OPERATORS],
    (overlap, {"x": np.arange(4.0), "y": np.array([2.0, 3])}),
    (overlap, {"x": np.array([2.0, 3]), "y": np.arange(4.0)}),
    (cubical, {"x": np.arange(4.0).reshape(2, 2)}),
    (last_if_any, {"x": np.array(3.0)}),
    (ops.matmul, {"a": np.arange(12.0).reshape(2, 1, 2, 3), "b": np.arange(18.0).reshape(3, 3, 2)}),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("op", "arguments"), CALLS, ids=[op.name for op, _ in CALLS])
def test_the_formula_that_is_shown_computes_what_the_definition_does(op, arguments):
    arguments = arguments or worked.declared(op)[0]
    calls = [(op, arguments)]
    trace = op.trace(op.variant(arguments))
    if differentiable_inputs(trace) and is_listed(op.gradient) == is_listed(op):
        results = opsem.evaluate(op, **arguments)
        pairs = zip(trace.results, results if trace.is_tuple else [results], strict=True)
        weights = [value for result, value in pairs if holds_reals(result.sort)]
        calls.append((op.gradient, dict(zip(op.gradient.signature.parameters, weights, strict=False)) | arguments))
    for called, given in calls:
        expected, found = (leaves(opsem.evaluate(each, **given)) for each in (called, as_shown(called, given)))
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("mv", ["out[i] = Σ(k < w.shape[1]) w[i, k] * x[k]"]),
        ("sigmoid", ["out[i] = 1 / (1 + exp(-x[i]))"]),
        ("mv_grad", ["∂x.shape = [w.shape[1]]", "∂x = mtv(w, dy)"]),
        ("dot_grad", ["∂x[i] = dy[()] * y[i]"]),
        ("sum_axis", ["out[i] = Σ(k < x.shape[a]) x[insert(i, a, k)]", "a = from_front(axis, x.rank)"]),
        (
            "cross_entropy",
            ["out[()] = (Σ(k < logits.shape[0]) -log_softmax(logits, 1)[k, labels[k]]) / logits.shape[0]"],
        ),
        (
            "attention",
            [
                "out.shape = [*q.shape[:-1], v.shape[-1]]",
                "A[*b, i, j] = (Σ(m < q.shape[-1]) q[*b, i, m] * k[*b, j, m]) * c",
                "c = where(scale is None, 1 / sqrt(maximum(q.shape[-1], 1)), scale)",
            ],
        ),
        ("attention_grad", ["∂v[*b, i, j] = Σ(m < q.shape[-2]) B[*b, m, i] * dy[*b, m, j]", "B = softmax(A, -1)"]),
        ("lengths_partition", ["parts[k][i, *b] = values[nth(keys % shards, k, i), *b]"]),
        ("bc_rank", ["bc_rank(a, b, o) ⇔ o.len == maximum(a.len, b.len)"]),
    ],
)
def test_formulas_read_like_a_textbook(name, lines):
    case = stated(names.built_in(name)).cases[0]
    assert set(lines) <= {*case.shapes, *case.formula, *case.abbreviations}


def test_options_that_only_change_a_number_share_a_formula():
    plain, causal = stated(ops.attention).cases
    assert (plain.options, causal.options) == ("causal=False", "causal=True")
    assert "a = where(align == 'start', 0, k.shape[-2] - q.shape[-2])" in causal.abbreviations
    assert len(stated(ops.cross_entropy).cases) == 6


def test_a_chain_of_stencils_is_not_written_out():
    assert len("".join(stated(blurred).formulas)) < 10_000


def test_a_call_is_printed_as_its_signature_takes_it():
    @definition
    def mixed(a: Int, flag: bool, b: Int, *, c: Int | None = None, mode: Literal["x", "y"] = "x"):
        return a + b

    @theorem
    def about(n: Int):
        return mixed(n, True, 2, c=3) == mixed(n, False, 2, mode="y")

    assert stated(about).cases[0].formula == ["mixed(n, flag=True, b=2, c=3) == mixed(n, flag=False, b=2, mode='y')"]
    assert "shapes.pad(a, o.len)" in stated(names.built_in("bc_ok")).cases[0].formula[0]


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
    for name, each in names.theory().items():
        if each.noun == "operator" and name != "bmm":  # each of these would run the prover
            continue
        shown = json.loads(cli("show", name, "--json").stdout)
        assert (shown["name"], shown["doc"]) == (name, each.doc)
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
    assert "1. ```: x.rank &gt;= 1\n</code>" in page
