"""One machine-checked definition of each tensor operator: proved, run, tested and documented."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsem import ops as ops
    from opsem import workspace as workspace
    from opsem.compiling import compile as compile
    from opsem.differential import check as check
    from opsem.differential.strategy import cases as cases
    from opsem.importing import from_torch as from_torch
    from opsem.inference import shape as shape
    from opsem.proofs import prove as prove
    from opsem.reference import evaluate as evaluate
    from opsem.spec import DefinitionError as DefinitionError
    from opsem.spec import SpecError as SpecError

# Where each public name lives. Nothing is imported until it is used.
_HOMES = {
    "DefinitionError": "opsem.spec",
    "SpecError": "opsem.spec",
    "cases": "opsem.differential.strategy",
    "check": "opsem.differential",
    "compile": "opsem.compiling",
    "evaluate": "opsem.reference",
    "from_torch": "opsem.importing",
    "prove": "opsem.proofs",
    "shape": "opsem.inference",
}

__all__ = ["ops", "workspace", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = getattr(importlib.import_module(_HOMES[name]), name)
    elif name in ("ops", "workspace"):
        value = importlib.import_module(f"opsem.{name}")
    else:
        raise AttributeError(f"module 'opsem' has no attribute {name!r}")
    globals()[name] = value
    return value
