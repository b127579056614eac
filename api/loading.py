"""Loading what a user names as `module:name` or `path/to/file.py:name`, here or in a worker process."""

import importlib
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from opsem.spec import Definition, DefinitionError, Operator
from opsem.spec.errors import did_you_mean

_PAIR = re.compile(r"(.+:[\w.]+)(->|<-)(.+:[\w.]+)")
"""Two PyTorch modules with the same weights. The arrow leaves the reference, and the last one is meant."""


class LoadError(Exception):
    """What was named is not there, or the user's own code failed. The message has their file and line."""


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Also what a compiled library prints, or a compiler that is run on import."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def users_code(definition: Definition | None = None, only: type[Exception] = Exception) -> Iterator[None]:
    """Run code that a user wrote. What it prints goes to stderr, and an error is given with their file and line."""
    try:
        with printing_to_stderr():
            yield
    except LoadError:
        raise
    except (only, SystemExit) as error:
        raise LoadError(_located(error, definition)) from None


def _located(error: BaseException, definition: Definition | None) -> str:
    """The error after the innermost line of the user's own, or else after the definition's first line."""
    cause = str(error) if isinstance(error, DefinitionError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        cause = 'it exits. If it is also a script, put that part under `if __name__ == "__main__":`'
    libraries = ("<", *[sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")])
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] != "opsem"
        and not frame.f_code.co_filename.startswith(libraries)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places, cause = [(error.filename, error.lineno)], f"{type(error).__name__}: {error.msg}"
    elif not places and definition is not None:
        places = [(definition.function.__code__.co_filename, definition.function.__code__.co_firstlineno)]
    if not places:
        return cause
    file, line = places[-1]
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}: {cause}"


def _importable_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _file(path: Path) -> ModuleType:
    """The module that `import` would give beside the file, so that it sees its neighbours and loads once."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _importable_from(root)
    name = ".".join(parts)
    try:
        found = importlib.util.find_spec(name)
    except ModuleNotFoundError, ValueError:
        found = None
    if found is None or found.origin is None or Path(found.origin).resolve() != path:
        name = f"_file_{crc32(bytes(path)):08x}"  # its own name is taken, as by operator.py, or is not a name
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__spec__ = str(path), importlib.util.spec_from_file_location(name, path)
        module.__package__ = name if path.stem == "__init__" else name.rpartition(".")[0]
        if path.stem == "__init__":
            module.__path__ = [str(path.parent)]
        try:
            if b"\0" in path.read_bytes():  # Python's own message names neither the file nor the cause
                raise LoadError(f"{path.name} is not Python source in UTF-8: if it is UTF-16, save it as UTF-8")
            # Never from cached bytecode, which misses an edit made within the same second.
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_path(place: str) -> bool:
    is_there = "." in place and os.path.exists(place)
    return is_there or place.endswith(".py") or "/" in place or os.sep in place


def module_at(place: str) -> ModuleType:
    """`path/to/file.py`, or a module that can be imported from the current folder."""
    path = Path(os.path.expanduser(place))
    if ".py:" in place:
        raise LoadError(f"expected a whole file, as in {place.partition('.py:')[0]}.py, not {place!r}")
    if path.suffix == ".ipynb":
        raise LoadError(f"{place} is a notebook: call opsem from its cells, or save the code as a .py file")
    if not is_path(place):
        return _module(place)
    if not path.is_file():
        neighbours = [str(file) for file in path.parent.glob("*.py")]
        problem = f"{place} is a folder: name a file in it" if path.is_dir() else f"there is no file {place}"
        raise LoadError(problem + did_you_mean(place, neighbours))
    with users_code():
        return _file(path.resolve())


def _module(name: str) -> ModuleType:
    if not is_module(name):
        raise LoadError(f"there is no module {name!r}{did_you_mean(name, [file.stem for file in Path().glob('*.py')])}")
    parent, _, last = name.rpartition(".")
    if parent and not hasattr(_module(parent), "__path__") and name not in sys.modules:
        raise LoadError(f"{parent} is not a package: to name what it defines, write {parent}:{last}")
    with users_code():
        return importlib.import_module(name)


def is_module(name: str) -> bool:
    _importable_from(Path.cwd())
    first = name.partition(".")[0]
    return first.isidentifier() and (first in sys.modules or importlib.util.find_spec(first) is not None)


def object_at(target: str) -> Any:
    """`module:name` or `path/to/file.py:name`. The name may have dots."""
    if pair := _PAIR.fullmatch(target):
        return _of_pair(*pair.groups())
    place, _, dotted = target.rpartition(":")
    if not place and is_path(target):
        raise LoadError(f"name one function of the file, as in {target}:name")
    if not place or not dotted or place.endswith(":"):
        raise LoadError(f"expected module:name or path/to/file.py:name, with one colon, not {target!r}")
    found: Any = module_at(place)
    for name in dotted.split("."):
        with users_code():
            forward = getattr(found, name.removesuffix("_grad"), None)
            if hasattr(found, name):
                found = getattr(found, name)
            elif isinstance(forward, Operator):
                found = forward.gradient
            else:
                raise LoadError(f"{place} has no {dotted!r}{did_you_mean(name, dir(found))}")
    return found


def home_of(target: str) -> ModuleType:
    """The module that a target is in."""
    pair = _PAIR.fullmatch(target)
    return module_at((pair[3] if pair else target).rpartition(":")[0])


def _of_pair(first: str, arrow: str, last: str) -> Any:
    """The reference alone does not need the kernel's file, which must never run in the process that judges."""
    from opsem.frontends.torch.constructing import like, redrawn

    with users_code():
        if arrow == "<-":
            return redrawn(object_at(last), home_of(last))[0]
        return like(object_at(first), object_at(last), home_of(first))


def traced(definition: Definition) -> Definition:
    """A definition runs when it is first used. Do that here, where its errors are known to be its author's."""
    with users_code(definition):
        definition.traces()
    return definition


def definitions_in(place: str) -> dict[str, Definition]:
    """All that a file or module defines, in order: what it only imports is left out, and private names are not."""
    module = module_at(place)
    found: dict[Definition, str] = {}
    for name, value in list(vars(module).items()):
        for key, member in _members(name, value):
            home = sys.modules.get(member.function.__module__, module)
            if home is module or not any(member is other for other in vars(home).values()):
                found.setdefault(member, key)
    for definition in list(found):
        written = definition.written_gradient()  # it may have no name, or have lost it to a later one
        if written and written.function.__module__ == module.__name__:
            found.setdefault(written, f"{found[definition]}.gradient")
    return {name: traced(definition) for definition, name in found.items()}


def _members(name: str, value: Any) -> list[tuple[str, Definition]]:
    pairs = enumerate(value) if type(value) in (list, tuple) else value.items() if type(value) is dict else ()
    named = [(name, value), *[(f"{name}[{key!r}]", member) for key, member in pairs]]
    return [(key, member) for key, member in named if isinstance(member, Definition)]
