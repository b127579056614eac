"""Operators from the PyTorch references that users already have."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opsem.differential.errors import UsageError
from opsem.differential.operators import ImportedOperator, ProbedOperator
from opsem.differential.running.libraries import imported
from opsem.spec.nesting import recursing
from opsem.spec.parameters import signature_of


@recursing
def from_torch(
    fn: Callable[..., Any], example_args: Any, also: Mapping[str, Sequence[Any]] | None = None
) -> ImportedOperator:
    """The operator that a PyTorch function or `nn.Module` computes, at the ranks of the example and at any sizes.

    `also` has further values to check for arguments that are not tensors, and `[None]` for a tensor that is optional.
    Raises DefinitionError, with the operation and its line, for what cannot be imported.
    """
    imported("torch", "torch")
    from opsem.frontends.torch.operators import Imported

    return Imported(fn, example_args, also or {})


def from_example(
    reference: Callable[..., Any], example: Any, options: Mapping[str, Any], kernel: Any = None
) -> ProbedOperator:
    """A PyTorch function or module as an operator for checks, whose `description` is its domain.

    `options` are those of the check, and `also`. If they ask for gradients, and the kernel is a module with the
    same parameters, those become arguments too.
    """
    imported("torch", "torch")
    from opsem.frontends.torch.calls import Form, taken_apart
    from opsem.frontends.torch.modules import twins, weight_name
    from opsem.frontends.torch.probed import Probed
    from opsem.frontends.torch.state import State
    from opsem.frontends.torch.steps import are_steps_meant, is_unbounded, steps_of

    if isinstance(reference, type) or not callable(reference):
        raise UsageError(f"the reference must be a function, or a module that is constructed, not {reference!r:.60}")
    requires, build, state = options.get("requires"), options.get("build") or {}, State(reference)
    stated = [*(signature_of(requires).parameters if callable(requires) else ()), *(() if callable(build) else build)]
    named = [*stated, *[name for key in ("fixed", "dtype_of") for name in options.get(key) or ()]]

    form, leaves = taken_apart(reference, example, named)

    def probed(form: Form, leaves: Mapping[str, Any]) -> Probed:
        seen_to, empties = [*leaves] if callable(build) else stated, options.get("min_size") == 0
        made = Probed(reference, form, leaves, options.get("also") or {}, state, seen_to, empties)
        if options.get("gradients"):
            shared = twins(state.parameters, kernel)
            made.weights = {weight_name(theirs): state.parameters[own] for own, theirs in shared.items()}
            made.unchecked = [name for name in state.trained if name not in shared]
        return made

    made = probed(form, leaves)
    rising = [name for name, x in leaves.items() if name not in named and not callable(build) and steps_of(name, x)]
    if unbounded := [name for name in rising if is_unbounded(made.survey, name)]:
        other = probed(*taken_apart(reference, example, named, unbounded))
        return other if are_steps_meant(other.survey, unbounded) else made
    return made
