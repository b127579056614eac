"""What each ATen operation means in the term language. Read values.py first; each other file has a family of rules."""

import inspect
from collections.abc import Callable
from typing import Any

from opsem.frontends.torch.rounding import by_name
from opsem.frontends.torch.rules import elementwise, indexing, layers, norms, orders, reductions, views  # noqa: F401
from opsem.frontends.torch.rules.values import RULES, Result, Unsupported

_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
"""Arguments whose effect is all in the dtype of a result."""


def rule_for(target: Any) -> Callable[..., Any] | None:
    """The rule for this overload of an operation, or else the one for all its overloads."""
    namespace, _, name = str(target).partition(".")
    return RULES.get(name) or RULES.get(name.partition(".")[0]) if namespace == "aten" else None


def applied_rule(rule: Callable[..., Any], target: Any, out: Result, args: Any, kwargs: Any) -> Any:
    given = by_name(target, args, kwargs)
    own = [each for each in target._schema.arguments if each.name not in _PLACEMENT]
    named = {each.name: given[each.name] for each in own if each.kwarg_only}
    listed = [given[each.name] for each in own if not each.kwarg_only]
    try:
        inspect.signature(rule).bind(out, *listed, **named)
    except TypeError:
        raise Unsupported("with these arguments") from None
    return rule(out, *listed, **named)
