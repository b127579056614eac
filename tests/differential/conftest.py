import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """A failing check saves its case in the current folder."""
    monkeypatch.chdir(tmp_path)
