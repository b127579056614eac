"""`opsem verify`, the replay of what it refutes, and its tests for pytest."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

KERNELS = """
import torch
import triton
import triton.language as tl

@triton.jit
def _negate(x, out, n, SLACK: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + at, -tl.load(x + at, mask=at < n + SLACK), mask=at < n)

def negate(x, slack=0):
    out = x.new_empty(x.shape)
    _negate[(triton.cdiv(len(x), 16),)](x.contiguous(), out, len(x), slack)
    return out

def careless(x):
    return negate(x, 1)

def reference(x):
    return -x
"""


@pytest.mark.slow
def test_a_refutation_has_reports_and_replays(cli, write):
    write("kernels.py", KERNELS)
    result = cli("verify", "kernels.py:reference", "kernels.py:careless", "--shape", "9", "--json", "--junit", "r.xml")
    bounds = json.loads(result.stdout)["goals"]["bounds"]
    assert (result.exit_code, bounds["status"], bounds["shapes"]) == (1, "refuted", {"x": [1]})
    assert "kernels.py:9" in bounds["reason"]
    assert "kernels.py:9" in ElementTree.parse("r.xml").find(".//failure").get("message")
    assert Path(bounds["saved"]).parent.name == "opsem-failures"

    again = cli("replay", bounds["saved"])
    assert (again.exit_code, "kernels.py:9" in again.stdout) == (1, True)
    assert cli("replay", bounds["saved"], "kernels.py:negate").exit_code == 0


def test_a_proof_has_status_0(cli, write):
    write("kernels.py", KERNELS)
    result = cli("verify", "kernels.py:negate", "--shape", "9", "--max-size", "1000000")
    assert result.exit_code == 0, result.output
    assert "bounds    proved" in result.stdout


def test_a_launcher_has_to_be_named(cli):
    result = cli("verify", "softmax")
    assert (result.exit_code, "launcher" in result.stderr) == (2, True)


def test_a_table_of_launchers_makes_tests(write, tmp_path, capsys):
    tests = """
from opsem.pytest_plugin import kernel_proofs

given = {"reference": reference, "example": (torch.ones(9),)}
test_proofs = kernel_proofs({negate: given, careless: given}, max_size=1000, save=None)
"""
    path = write("test_launchers.py", KERNELS + tests)
    pytest.main([str(path), "-q", "-p", "no:cacheprovider", "-p", "no:xdist", "--rootdir", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "1 failed, 1 passed" in printed
    assert "test_proofs[careless]" in printed
    assert "bounds    refuted" in printed
