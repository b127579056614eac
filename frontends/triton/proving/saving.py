"""A refutation on disk, as a saved case that holds all it needs but the launcher."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from opsem.differential import saving
from opsem.differential.errors import UsageError
from opsem.differential.reporting.snippets import name_of, target_of
from opsem.frontends.triton.proving.runs import SampleRun
from opsem.frontends.triton.proving.wrappers import Backward, WithOut
from opsem.frontends.triton.wraps import Wrap


def save(parent: Path, launcher: Callable[..., Any], goal: str, message: str, case: SampleRun | Wrap) -> Path:
    backward, has_out = None, isinstance(launcher, WithOut)
    if isinstance(launcher, Backward):
        backward = [launcher.results, [*launcher.inputs]]
    if isinstance(launcher, Backward | WithOut):
        launcher = launcher.kernel
    header = {
        "operator": None,
        "kernel": target_of(launcher),
        "goal": goal,
        "backward": backward,
        "out": has_out,
        "failure": {"kind": goal, "message": message},
    }
    entry = case._asdict() if isinstance(case, Wrap) else vars(case)
    return saving.save(parent, f"{name_of(launcher).strip('<>')}-{goal}", header, [entry])


def replayed(saved: saving.Saved, launcher: Callable[..., Any]) -> str | None:
    """What is wrong, if anything still is."""
    try:
        entry = saved.decoded(saved.field("cases", list)[0])
        case = Wrap(**entry) if "program" in entry else SampleRun(**entry)
        launcher = Backward(launcher, *saved.index["backward"]) if saved.index["backward"] else launcher
        launcher = WithOut(launcher) if saved.index["out"] else launcher
    except (IndexError, KeyError, TypeError) as error:
        raise UsageError(f"{saved.path} is damaged: {error}") from None
    if isinstance(case, Wrap):
        return case.confirmed(launcher)
    fault = case.fault(launcher)
    return fault and fault.message
