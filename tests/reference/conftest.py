import pytest

from opsem.reference.codegen.source import RUNTIME
from opsem.reference.runtime import groups, numbers, reductions, scatters, segments, tensors


@pytest.fixture
def thresholds(monkeypatch):
    """Lowers some of the runtime's thresholds, so that small arguments take the paths that are meant for large ones."""

    def lower(**values):
        for name, value in values.items():
            monkeypatch.setitem(RUNTIME, name, value)  # a recording reads them there
            for module in (groups, numbers, reductions, scatters, segments, tensors):
                if hasattr(module, name):
                    monkeypatch.setattr(module, name, value)

    return lower
