"""Terms on NumPy values."""

import importlib
from typing import Any

# Imported on first use, so that shape inference can use the analyses of this package without loading NumPy.
_HOMES = {
    "Call": "opsem.reference.calls",
    "Program": "opsem.reference.program",
    "TooLarge": "opsem.spec.errors",
    "accepted_dtypes": "opsem.reference.dtypes",
    "result_dtypes": "opsem.reference.dtypes",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"opsem.reference has no {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
