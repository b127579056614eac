"""ONNX's own node tests, through the reference. Run as a script, this rewrites the counts in docs/onnx.md."""

import re
import warnings
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx_rules
import pytest
from onnx_rules import RULES, Outside, need, our

import opsem

onnx = pytest.importorskip("onnx")
PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
COUNTS = re.compile(r"(?<=<!-- counts -->\n).*(?=<!-- end -->)", re.DOTALL)


@cache
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return collect_testcases(None)


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outputs_of(graph, inputs):
    (node,) = graph.node
    need(all(given.type.HasField("tensor_type") for given in graph.input), "an input that is not a tensor")
    values = {given.name: np.asarray(array(value)) for given, value in zip(graph.input, inputs, strict=True)}
    options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    options = {name: value.decode() if type(value) is bytes else value for name, value in options.items()}
    if node.op_type == "Split":
        options["outputs"] = len(node.output)
    try:
        found = RULES[node.op_type](*map(values.get, node.input), **options)
    except opsem.SpecError as error:
        if not (broken := re.search(r"requirement not met: (.*)|must hold (.*), not", str(error))):
            raise
        raise Outside(f"it breaks our requirement that {broken[1] or f'the values are {broken[2]}'}") from None
    found = found if type(found) is tuple else (found,)
    need(len(found) >= len(node.output), "an output that ours does not give: scores, or where a maximum is")
    return [value for name, value in zip(node.output, found, strict=False) if name]


def compare(found, expected, case):
    for ours, theirs in zip(found, expected, strict=True):
        if type(theirs) is list:
            compare(ours, theirs, case)
            continue
        theirs = np.asarray(array(theirs))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:  # ONNX's runner allows bfloat16 two of its steps
            rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol, case.atol)


def run_all():
    """The failures, and the counts as the page shows them."""
    cases, failures, passed, used, left = node_tests(), {}, Counter(), set(), defaultdict(Counter)
    single = [case for case in cases if len(case.model.graph.node) == 1 and "expanded" not in case.name]
    mapped = [case for case in single if case.model.graph.node[0].op_type in RULES]
    for case in mapped:
        graph = case.model.graph
        our.used.clear()
        try:
            for inputs, expected in case.data_sets:
                compare(outputs_of(graph, inputs), expected, case)
            need(our.used, "it gives back its input, so no operator of ours is called")
            passed[graph.node[0].op_type] += 1
            used |= our.used
        except Outside as reason:
            left[str(reason)][graph.node[0].op_type] += 1
        except Exception as error:
            failures[case.name] = error

    def listed(counts):
        return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))

    reasons = sorted(left.items(), key=lambda each: (-each[1].total(), each[0]))
    lines = [
        f"onnx {onnx.__version__} has {len(cases):,} node tests.",
        "",
        "| Tests | Outcome | ONNX operators |",
        "|---|---|---|",
        f"| {passed.total()} | **pass** | {listed(passed)} |",
        f"| {len(failures)} | **fail** | |",
        *[f"| {counts.total()} | not run: {reason} | {listed(counts)} |" for reason, counts in reasons],
        f"| {len(single) - len(mapped)} | not run: the catalogue has no such operator | |",
        f"| {len(cases) - len(single)} | not run: a graph, which is mostly another test's operator spelled out | |",
        "",
        f"Those that pass use {len(used)} of our operators: {', '.join(f'`{name}`' for name in sorted(used))}.",
    ]
    return failures, "\n".join(lines) + "\n"


def test_every_node_test_inside_our_domains_passes_and_the_page_counts_the_rest():
    failures, counts = run_all()
    assert failures == {}
    (shown,) = COUNTS.findall(PAGE.read_text("utf-8"))
    if shown.startswith(f"onnx {onnx.__version__} "):  # another version has other tests
        assert shown == counts, f"run: python {__file__}"
    assert int(re.search(r"(\d+) \| \*\*pass", counts)[1]) > 350


def test_a_wrong_rule_fails(monkeypatch):
    monkeypatch.setattr("test_onnx_nodes.RULES", {"Sub": onnx_rules.RULES["Add"]})
    assert "test_sub_bcast" in run_all()[0]


if __name__ == "__main__":
    failures, counts = run_all()
    PAGE.write_text(COUNTS.sub(lambda _: counts, PAGE.read_text("utf-8")), "utf-8")
    for name, error in failures.items():
        print(name, repr(error)[:600])
