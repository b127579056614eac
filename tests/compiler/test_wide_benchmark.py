"""The benchmark covers the catalogue, and its peers compute what we do. Nothing here is about speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from opsem import ops

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kernels.py"


def rows_of(folder, *options):
    for library in ("torch", "jax", "scipy", "matplotlib"):
        pytest.importorskip(library)
    command = [sys.executable, SCRIPT, "--size", "1e2", "--interface", "evaluate", "--json", "rows.json", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads((folder / "rows.json").read_text())["rows"]


@pytest.mark.slow
def test_every_operator_has_arguments_and_peers_that_agree_with_it(tmp_path):
    rows = rows_of(tmp_path, "--peer", "numpy", "torch", "--once")
    assert {row["name"] for row in rows} == set(ops.__all__)
    assert [row for row in rows if row["seconds"].keys() != {"evaluate", "numpy", "torch"}] == []


def test_a_page_gets_the_figures_and_the_plot(tmp_path):
    page = tmp_path / "speed.md"
    page.write_text("before\n<!-- figures -->\nstale\n<!-- end -->\nafter\n")
    rows = rows_of(tmp_path, "tile*", "--peer", "numpy", "jax", "--once", "--page", page.name)
    assert len(rows) == 4 and all("jax" in row["seconds"] for row in rows)
    text = page.read_text("utf-8")
    assert text.startswith("before") and text.endswith("after\n") and "`tile_grad`" in text and "stale" not in text
    assert "tile" in (tmp_path / "speed.svg").read_text("utf-8")
