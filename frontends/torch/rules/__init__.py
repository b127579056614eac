"""What each ATen operation means in the term language. Read values.py first; each other file has a family of rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opsem.frontends.torch.rules import entrywise, indexing, layers, norms, orders, reductions, views  # noqa: F401
from opsem.frontends.torch.rules.values import RULES


def rule_for(target: Any) -> Callable[..., Any] | None:
    """The rule for this overload of an operation, or else the one for all its overloads."""
    namespace, _, name = str(target).partition(".")
    return RULES.get(name) or RULES.get(name.partition(".")[0]) if namespace == "aten" else None
