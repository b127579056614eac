"""The Python blocks of each page run, in order, as one script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):  # each on the lines that it has in the page
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    for library in re.findall(r"^\s*(?:import|from) (torch|jax|numba|onnx\w*|dask)\b", script, re.MULTILINE):
        pytest.importorskip(library)
    (tmp_path / "page.py").write_text(script, "utf-8")
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
