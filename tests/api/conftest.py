import sys
import textwrap

import pytest
from click.testing import CliRunner

from opsem.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `opsem` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = set(sys.modules)
    yield lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    """Saves a user's file, whose first line imports the language."""

    def save(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("from opsem.spec import *\n" + textwrap.dedent(source).lstrip("\n"), "utf-8")
        return path

    return save
