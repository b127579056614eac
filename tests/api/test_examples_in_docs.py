"""The Python blocks of each page run, in order, as one script. Its commands parse, and the quick ones run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from opsem.cli import main

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ )?(?:\w+=\S+ )?opsem ([a-z].*)\n((?:(?!\$ |opsem ).*\n)*)", re.MULTILINE)
EVERY_PAGE = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
PAGES = [page for page in EVERY_PAGE if BLOCK.search(page.read_text("utf-8"))]
QUICKLY = """
import runpy
from opsem.differential.efforts import EFFORTS

EFFORTS["standard"] = EFFORTS["quick"]
runpy.run_path("page.py", run_name="__main__")
"""


def commands():
    """The words of each command in a block, and the output that a console block shows for it."""
    for page in EVERY_PAGE:
        for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text("utf-8")):
            for line, after in COMMAND.findall(block):
                typed = re.split(r"  |&&", line)[0]
                yield pytest.param(shlex.split(typed), after if kind == "console" else "", id=f"{page.name}: {typed}")


@pytest.mark.parametrize(("words", "shown"), [*commands()])
def test_commands(cli, words, shown):
    verb, *arguments = words
    main.get_command(click.Context(main), verb).make_context(verb, [*arguments])
    if verb in ("list", "show", "shape", "prove") and not any(".py" in word for word in arguments):
        result = cli(*words)
        assert result.output == shown if shown else result.exit_code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):  # each on the lines that it has in the page
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    for library in re.findall(r"^\s*(?:import|from) (torch|triton|jax|numba|onnx\w*|dask)\b", script, re.MULTILINE):
        pytest.importorskip(library)
    if "opsem.compile(" in script:
        pytest.importorskip("numba")
    (tmp_path / "page.py").write_text(script, "utf-8")
    result = subprocess.run([sys.executable, "-c", QUICKLY], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
