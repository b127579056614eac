"""From the words of a command to the definitions that they name: built in, a user's own, or imported from PyTorch."""

import importlib.util
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opsem.cli import WrongCall as WrongCall
from opsem.loading import LoadError, home_of, is_module, is_path, module_at, printing_to_stderr, traced, users_code
from opsem.loading import object_at as object_at  # reports of failures have printed this import
from opsem.manual import names
from opsem.spec import Definition, DefinitionError, Operator
from opsem.spec.errors import not_installed

if TYPE_CHECKING:
    from opsem.differential.running.isolation import Runner


def paired(targets: Sequence[str], runner: Runner) -> Sequence[str]:
    """A reference and a kernel, if that is a module. A file alone stands for its Model, or for its ModelNew."""
    if len(targets) == 2 and ".py" in targets[0] and ".py" in targets[1]:  # each may take seconds to import
        runner.begin(module_at, targets[1] if targets[1].endswith(".py") else targets[1].rpartition(":")[0])
    are_files = len(targets) in (1, 2) and all(target.endswith(".py") for target in targets)
    if are_files and importlib.util.find_spec("torch"):
        from opsem.frontends.torch import spare

        spare.start()
    if are_files and hasattr(module_at(targets[0]), "Model"):
        targets = f"{targets[0]}:Model", f"{targets[-1]}:ModelNew"
    are_named = len(targets) == 2 and all(":" in target and not target.endswith(".py") for target in targets)
    if are_named and _is_torch(object_at(targets[0]), targets[0], {}) and runner.ask(_is_module, targets[1]):
        return "<-".join(targets[::-1]), "->".join(targets)
    return targets


def _is_module(target: str) -> bool:
    """Or a class of them."""
    import torch

    return isinstance(object_at(target), type | torch.nn.Module)


def _is_torch(found: Any, target: str, options: Mapping[str, Any]) -> bool:
    """Whether it is meant as a PyTorch reference: it has an example, or its file or the check speaks of torch."""
    if isinstance(found, Definition) or not callable(found):
        return False
    if "example" in options or hasattr(home_of(target), "get_inputs"):
        return True
    near = [found, *vars(home_of(target)).values(), *getattr(found, "__globals__", {}).values()]
    homes = [each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", "") for each in near]
    return "torch" in [options.get("library"), *[str(home).partition(".")[0] for home in homes]]


def _imported(found: Any, target: str, options: Mapping[str, Any], probes: bool) -> Operator:
    if importlib.util.find_spec("torch") is None:
        raise WrongCall(not_installed("torch", "torch"))
    with users_code():
        from opsem.frontends.torch import from_example, from_torch
        from opsem.frontends.torch.constructing import constructed, gaps_of_file
        from opsem.frontends.torch.examples import example_args

        reference = constructed(found, home_of(target))
        given = example_args(reference, home_of(target), options)
    try:
        with printing_to_stderr():
            operator = from_example(reference, given, options) if probes else from_torch(reference, given)
    except DefinitionError as error:  # it names the line itself
        raise LoadError(str(error)) from None
    operator.target, operator.file_gaps = target, gaps_of_file(home_of(target))
    return operator


def definition_named(target: str, options: Mapping[str, Any] | None = None, probes: bool = False) -> Definition:
    """A built-in name, `module:name` or `path/to/file.py:name`. A check's options may give a reference its example.

    With `probes` a reference is only run, which is enough for a check. Otherwise it is imported as a formula.
    """
    if ":" not in target:
        if is_path(target):
            raise WrongCall(f"name one definition of the file, as in {target}:my_operator")
        try:
            return names.built_in(target)
        except LookupError as error:
            raise WrongCall(str(error)) from None
    forward, name, options = target.removesuffix("_grad"), target.rpartition(":")[2], options or {}
    is_derived = forward != target and not hasattr(home_of(target), name)
    if is_derived and _is_torch(getattr(home_of(target), name.removesuffix("_grad"), None), forward, options):
        with users_code():
            return _imported(object_at(forward), forward, options, probes).gradient
    found = object_at(target)
    if _is_torch(found, target, options):
        return _imported(found, target, options, probes)
    if not isinstance(found, Definition):
        raise WrongCall(f"{target} is a {type(found).__name__}, not an @operator, a @gradient or a @theorem")
    return traced(found)


def is_place(target: str) -> bool:
    """Whether this is a whole file or module. A built-in name comes before a module of that name."""
    if ":" in target and not target.endswith(".py"):
        return False
    try:
        names.built_in(target)
    except LookupError:
        return is_path(target) or is_module(target)
    return False
