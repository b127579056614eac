"""The line of the user's own code that an error comes from."""

import dis
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import TracebackType

_INSTALLED = ("<", *[sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")])
_FRAMEWORKS = ("torch", "triton", "jax", "numpy", "loky")
"""An installed kernel calls these, and is called by them."""


@cache
def _ours() -> tuple[str, ...]:
    packages = ("opsem", "opsem.differential", "opsem.frontends", "opsem.reference", "opsem.spec")
    files = [os.path.realpath(str(import_module(name).__file__)) for name in packages]
    return tuple(os.path.dirname(file) + os.sep for file in files)


def is_ours(file: str) -> bool:
    return os.path.realpath(file).startswith(_ours())


def is_users(file: str) -> bool:
    is_typed_in = file.startswith(("<ipython", "<string", "<stdin"))
    return (is_typed_in or not file.startswith(_INSTALLED)) and not is_ours(file)


def at_line(frames: Sequence[tuple[str, int]]) -> str:
    """Of these, outermost first: the innermost of the user's own, and of an installed kernel that it calls."""
    start = max(
        [k + 1 for k, (file, _) in enumerate(frames) if is_ours(file) and file.endswith("harness.py")], default=0
    )
    called = [frame for frame in frames[start:] if not is_ours(frame[0])]
    installed = [
        frame for frame in called if "-packages" in frame[0] and set(frame[0].split(os.sep)).isdisjoint(_FRAMEWORKS)
    ]
    own = [frame for frame in called if is_users(frame[0])]
    chosen = own[-1:] or installed[-1:] or called[:1]
    inner = [frame for frame in installed[-1:] if frames.index(frame) > frames.index(chosen[0])]
    return "".join(f" ({word} {file}:{line})" for word, (file, line) in zip(("at", "in"), chosen + inner, strict=False))


def described(error: BaseException) -> str:
    """An error that is raised from another, as Triton's interpreter does, is placed where the first one is."""
    frames, cause = [], error
    while True:
        frames += [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
        if cause.__cause__ is None or len(frames) > 1000:
            # Triton's compiler quotes the kernel's source, and leaves its reason to the cause.
            shown = cause if type(error).__name__ == "CompilationError" else error
            text = getattr(shown, "error_message", None) or str(shown).strip()
            return f"{type(error).__name__}: {text:.600}{at_line(frames)}"
        cause = cause.__cause__


_MISHAP = re.compile(r"error|fail|illegal|memory|status", re.IGNORECASE)
"""A launcher raises RuntimeError both to decline a size and to pass on what went wrong on its device."""
_DECLINED_BY_TRITON = ("CompileTimeAssertionFailure", "OutOfResources")
_TOO_LARGE_A_BLOCK = "exceeds triton maximum tensor numel"
_SHAPE = re.compile(r"\w*shape|sizes?|strides?|dims")


def _cause(error: BaseException) -> BaseException | None:
    """The error that it was raised from or in handling, unless the kernel's caller was handling that."""
    is_disowned = error.__suppress_context__ and not _MISHAP.search(str(error))
    context = None if is_disowned else error.__context__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_handled = context and context.__traceback__ and context.__traceback__.tb_frame in frames
    return error.__cause__ or (context if is_handled else None)


def _is_deliberate(place: TracebackType) -> bool:
    """Whether it is at an `assert`, a `raise` or a `rows, columns = x.shape`."""
    *before, last = [each for each in dis.get_instructions(place.tb_frame.f_code) if each.offset <= place.tb_lasti]
    if last.opname not in ("UNPACK_SEQUENCE", "UNPACK_EX"):
        return last.opname == "RAISE_VARARGS"
    names = [str(each.argval) for each in before if each.positions and each.positions.lineno == place.tb_lineno]
    return "zip" not in names and any(map(_SHAPE.fullmatch, names))


def is_refusal(error: BaseException) -> bool:
    """Whether the kernel's own code has declined its arguments, and no library has stumbled over them."""
    if type(error).__name__ in _DECLINED_BY_TRITON or _TOO_LARGE_A_BLOCK in str(error):
        return True
    cause = _cause(error)
    if cause is not None and not isinstance(cause, KeyError):  # that is a size missing from a table of kernels
        return is_refusal(cause)
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    is_plain = not _MISHAP.search(str(error))
    is_declining = isinstance(error, AssertionError | ValueError | NotImplementedError) and (is_plain or cause is None)
    if place is None or not (is_declining or (type(error) is RuntimeError and is_plain)):
        return False
    code, module = place.tb_frame.f_code, str(place.tb_frame.f_globals.get("__name__"))
    is_own = module.partition(".")[0] not in (*_FRAMEWORKS, "opsem") or code.co_name.endswith("_assert")
    return is_own and _is_deliberate(place)
