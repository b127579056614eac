"""The page on trust lists all the code that a verdict rests on, with its size."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs" / "trust.md").read_text("utf-8")
ROWS = [
    ({ROOT / folder / name for name in re.findall(r"`(\w+\.py)`", names)}, int(lines.replace(",", "")))
    for folder, lines, names in re.findall(r"(?m)^\| `([\w/]+)`, [^|]+ \| ([\d,]+) \| (.*) \|$", PAGE)
]
TRITON_ROWS = [
    ([ROOT / folder / name for name in re.findall(r"`(\w+\.py)`", names)], int(lines.replace(",", "")))
    for folder, lines, names in re.findall(r"(?m)^\| `(frontends/triton/\w*/?)` \| ([\d,]+) \| (.*) \|$", PAGE)
]
LISTED = set().union(*[files for files, _ in ROWS])
NOT_RELIED_ON = ("opsem.spec.display.", "opsem.spec.reverse_mode")
"""One prints, and what the other derives is proved like any gradient."""


def lines_in(files):
    return sum(len(file.read_text("utf-8").splitlines()) for file in files)


def test_the_list_has_the_whole_core_and_all_that_it_imports():
    assert set((ROOT / "proofs" / "core").glob("[a-z]*.py")) <= LISTED
    source = "\n".join(file.read_text("utf-8") for file in LISTED)
    imported = re.findall(r"from (opsem\.\w+\.\S+) import", source)
    imported += [f"opsem.spec.{name}" for name in re.findall(r"from opsem.spec import (\w+)", source)]
    relied_on = [name for name in imported if not name.startswith(NOT_RELIED_ON)]
    assert {ROOT.joinpath(*name.split(".")[1:]).with_suffix(".py") for name in relied_on} <= LISTED


def test_the_sizes_are_right():
    assert [lines_in(files) for files, _ in ROWS] == pytest.approx([lines for _, lines in ROWS], rel=0.1)
    total = re.search(r"That is about ([\d,]+) lines", PAGE)[1]
    assert lines_in(LISTED) == pytest.approx(int(total.replace(",", "")), rel=0.05)


def test_all_that_verify_adds_is_listed_but_its_guesses_runs_and_reports():
    untrusted = {"indexing", "overflow", "report", "runs", "sampling", "saving"}
    proving = {file for file in ROOT.glob("frontends/triton/proving/[a-z]*.py") if file.stem not in untrusted}
    assert proving <= {file for files, _ in TRITON_ROWS for file in files}
    assert [lines_in(files) for files, _ in TRITON_ROWS] == pytest.approx([lines for _, lines in TRITON_ROWS], rel=0.1)
