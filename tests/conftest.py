import pytest

from opsem.differential.running.pacing import Pace


@pytest.fixture
def unshrunk(monkeypatch):
    """For a test of the verdict alone: shrinking a failure and trying advice on it take far longer."""
    monkeypatch.setattr(Pace, "time_to_investigate", lambda self: 0.0)
