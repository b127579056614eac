import pytest

from opsem.reference.interpreter import reductions, results


@pytest.fixture
def as_if_large(monkeypatch):
    """After a call of it, small arguments take the ways that are meant for large ones."""

    def lower(piece=3):
        monkeypatch.setattr(reductions, "PIECE", piece)
        monkeypatch.setattr(reductions, "MATRIX", 2 * piece)
        monkeypatch.setattr(reductions, "FREE_PADDING", -(10**9))
        monkeypatch.setattr(results, "SMALL_PART", 0)

    return lower
