"""A budget of work, for algorithms on terms that may run very long.

Work is counted in operations, not read from a clock, so a result does not depend on the machine. Each kind of
operation is weighted so that a unit is about a microsecond.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import CO_GENERATOR
from types import FrameType

_CALL_WORK = 2
"""Of a call of a small function, with the counting itself."""


@dataclass(eq=False)
class Budget:
    left: float


class OutOfWork(Exception):
    """The innermost budget is spent."""


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def spend(units: float) -> None:
    """Outside a budget this does nothing."""
    budget = _budget.get()
    if budget is not None:
        budget.left -= units
        if budget.left < 0:
            raise OutOfWork


def _count_call(frame: FrameType, event: str, _: object) -> None:
    # Python would swallow an exception from a generator that is being closed.
    if event == "call" and not frame.f_code.co_flags & CO_GENERATOR:
        spend(_CALL_WORK)


@contextmanager
def each_call_counted() -> Iterator[None]:
    """For a library in Python that counts no work itself. Python drops the hook once that has raised `OutOfWork`."""
    if sys.getprofile() is not None:  # a profiler is at work, and could not be put back
        yield
        return
    sys.setprofile(_count_call)
    try:
        yield
    finally:
        sys.setprofile(None)


def work_left() -> float:
    budget = _budget.get()
    return math.inf if budget is None else budget.left


@contextmanager
def own_budget(units: float) -> Iterator[Budget]:
    """A budget that the one round it does not pay for."""
    budget = Budget(units)
    token = _budget.set(budget)
    try:
        yield budget
    finally:
        _budget.reset(token)


@contextmanager
def at_most(units: float) -> Iterator[None]:
    """Runs the block on a part of the budget, and leaves it quietly when that part is spent.

    If it was all that was left, the next operation raises `OutOfWork`.
    """
    outer, allowed = _budget.get(), min(units, work_left())
    with own_budget(allowed) as inner:
        try:
            yield
        except OutOfWork:
            pass
        finally:
            if outer is not None:
                outer.left -= allowed - inner.left
