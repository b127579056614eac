"""One machine-checked definition of each tensor operator: proved, run, tested and documented."""

import importlib
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from opsem import ops as ops
    from opsem import workspace as workspace
    from opsem.checking import check as check
    from opsem.compiling import compile as compile
    from opsem.differential.strategy import cases as cases
    from opsem.frontends.torch import from_torch as from_torch
    from opsem.frontends.triton.emulation import emulate as emulate
    from opsem.frontends.triton.proving.verify import verify as verify
    from opsem.inference import shape as shape
    from opsem.proofs import prove as prove
    from opsem.reference.calls import evaluate as evaluate
    from opsem.spec import DefinitionError as DefinitionError
    from opsem.spec import SpecError as SpecError

# Where each public name lives. Nothing is imported until it is used.
_HOMES = {
    "DefinitionError": "opsem.spec",
    "SpecError": "opsem.spec",
    "cases": "opsem.differential.strategy",
    "check": "opsem.checking",
    "compile": "opsem.compiling",
    "emulate": "opsem.frontends.triton.emulation",
    "evaluate": "opsem.reference.calls",
    "from_torch": "opsem.frontends.torch",
    "prove": "opsem.proofs",
    "shape": "opsem.inference",
    "verify": "opsem.frontends.triton.proving.verify",
}

__all__ = ["ops", "workspace", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        try:
            value = getattr(importlib.import_module(_HOMES[name]), name)
        except ImportError as error:  # it waits for a call, so that `help` and `import *` work without the extras
            return partial(_refuse, error)
    elif name in ("ops", "spec", "workspace"):
        value = importlib.import_module(f"opsem.{name}")
    elif name == "__version__":
        value = importlib.import_module("importlib.metadata").version("opsem")
    else:
        raise AttributeError(f"opsem has no {name!r}: operators are in opsem.ops, and the language is in opsem.spec")
    globals()[name] = value
    return value


def _refuse(error: ImportError, /, *_args: Any, **_options: Any) -> NoReturn:
    raise error


def __dir__() -> list[str]:
    return __all__
