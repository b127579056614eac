"""A user's PyTorch function or module, ready to be run in float64."""

import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opsem.differential.dtypes import converted, dtype_named, is_half
from opsem.differential.errors import UsageError
from opsem.differential.probing.probes import Deferred, Run
from opsem.differential.probing.surveys import STEPS
from opsem.differential.running.blame import at_line, is_users
from opsem.frontends.torch.calls import Form, results_in
from opsem.frontends.torch.counting import Counting
from opsem.frontends.torch.dry_runs import DryRunner
from opsem.frontends.torch.orders import SORTS
from opsem.frontends.torch.rounding import Family, family_of, name_of
from opsem.frontends.torch.state import State
from opsem.frontends.torch.widening import Wide, Widening, as_array, handed, name_of_dtype, taken
from opsem.reference.dtypes import Array
from opsem.spec.primitives import FLOAT_DTYPES

SMALL = 1 << 18
"""The most elements of an example that is run as it is."""
_STEP = 100
"""What an operation costs by itself, in elements."""
_WEIGHTS_AN_ELEMENT = 16
"""Even the smallest case reads every weight, and so many cost as much as one element."""
_POLYNOMIAL = (Family.EXACT, Family.CAST, Family.ADDITION, Family.PRODUCT)


class Fatal(Exception):
    """The reference ends its process on these arguments."""


class Reference:
    """`example` has a value for each of the form's names."""

    def __init__(self, function: Callable[..., Any], form: Form, example: Mapping[str, Any], state: State) -> None:
        self.function, self.form, self.state = function, form, state
        self.dtypes = {name: x.dtype for name, x in example.items() if isinstance(x, torch.Tensor)}
        floats = [*self.dtypes.values(), *[x.dtype for x in state.tensors]]
        self.dtype = next((dtype for dtype in floats if name_of_dtype(dtype) in FLOAT_DTYPES), torch.float32)
        """The one that the example's values have, and that a check may choose."""
        self.held: Mapping[str, torch.Tensor] = {}
        """The weights that may be among a case's arguments."""
        self.changed: Sequence[str] = ()
        """The arguments that it writes to."""
        self.left: Sequence[str] = ()
        """Those of them that it does not return, and that so are further results."""
        self.is_flat = self.is_tuple = self.uses_orders = True
        self.restless: list[int] = []
        """The ids of the buffers that it writes to."""
        self.functions: Counter[Any] = Counter()
        """The ATen operations of one run."""
        self._weights: dict[Any, dict[int, torch.Tensor]] = {}
        self._dry_runner = DryRunner(function, form, self.dtypes)

    def weights(self, dtype: str | None = None, rounds: bool = False) -> dict[int, torch.Tensor]:
        """In float64, by the ids of the tensors that the reference holds, and as after `module.to(dtype)`.

        A kernel in half precision may or may not have rounded those in float32, so they are only if `rounds`.
        """

        def is_rounded(x: torch.Tensor) -> bool:
            is_kept = dtype in (None, "float64", name_of_dtype(x.dtype)) or not x.is_floating_point()
            return not is_kept and (rounds or not (is_half(dtype) and x.dtype is torch.float32))

        key = tuple(is_rounded(x) and dtype for x in self.state.tensors)
        if key not in self._weights:
            if len(self._weights) > 1:
                del self._weights[next(iter(self._weights))]
            self._weights[key] = {
                id(x): torch.asarray(converted(taken(x), dtype_named(own)).astype(np.float64) if own else taken(x))
                for x, own in zip(self.state.tensors, key, strict=True)
            }
        return self._weights[key] | {each: self._weights[key][each].clone() for each in self.restless}

    def dry_run(self, arguments: Mapping[str, Any]) -> None:
        """Where a size is 0, which its author may never have thought of."""
        own = {name: arguments[name] for name in self.form.names}
        has_zero = any(not x.size if type(x) is np.ndarray else type(x) is int and not x for x in own.values())
        if has_zero and not self._dry_runner.survives(own):
            raise Fatal("it ends its process, or never returns")

    def tensors(self, arguments: Mapping[str, Any], dtypes: Mapping[str, torch.dtype] | None = None) -> dict[str, Any]:
        """The arguments in the dtypes of the example, with any weights that are among them."""
        own = {**self.dtypes, **{name: x.dtype for name, x in self.held.items()}, **(dtypes or {})}
        return {name: handed(x, own[name]) if name in own and x is not None else x for name, x in arguments.items()}

    def _returned(self, given: Mapping[str, Any], others: Mapping[int, torch.Tensor] | None = None) -> Any:
        weights = {id(x): given[name] for name, x in self.held.items() if name in given}
        with self.state.in_place({**weights, **(others or {})}):
            args, keywords = self.form.filled(given)
            return self.function(*args, **keywords)

    def results(self, given: Mapping[str, Any], others: Mapping[int, torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Under a `Widening`. `others` stand in for tensors that it holds."""
        # PyTorch lets nothing write to a leaf of its graph.
        copies = {name: x.clone() for name in self.changed if (x := given[name]) is not None and x.requires_grad}
        own = {**given, **copies}
        return [*results_in(self._returned(own, others)), *[own[name] for name in self.left]]

    def values(self, given: Mapping[str, Any], mode: Widening | None = None) -> list[Array]:
        mode = mode or self.plain()
        with torch.no_grad(), mode.running():
            results = self.results(given)
        mode.returned(results)
        return [*map(taken, results)]

    def gradients(
        self, given: Mapping[str, Any], names: Sequence[str], cotangents: Callable[[int, Any], Array], mode: Widening
    ) -> list[Array | None]:
        """For each of `names`, or None where autograd gives nothing. `cotangents` takes a number and a shape."""
        with torch.enable_grad(), mode.running():
            inputs = [given[name].requires_grad_() for name in names]
            results = [y for y in self.results(given) if y.is_floating_point()]
        dys = [handed(cotangents(k, tuple(y.shape)), y.dtype) for k, y in enumerate(results)]
        reached = [k for k, y in enumerate(results) if y.requires_grad]
        if not (reached and inputs):
            return [None] * len(names)
        mode.turn_back()
        with mode.running():
            found = torch.autograd.grad(
                [results[k] for k in reached], inputs, [dys[k] for k in reached], allow_unused=True
            )
        return [None if x is None else taken(x) for x in found]

    def plain(self) -> Widening:
        return Widening(self.weights(), self.dtype)

    def attempt(
        self,
        arguments: Mapping[str, Any],
        change: Callable[[dict[str, Any]], Mapping[str, Any]] = dict,
        dtype: torch.dtype | None = None,
        spoils_orders: bool = False,
        is_lazy: bool = False,
    ) -> Run:
        """After a change to the tensors, and with `dtype` in place of the example's.

        If it `is_lazy`, a costly reference computes its values only once they are asked for.
        """
        in_full = partial(self.attempt, arguments, change, dtype, spoils_orders)
        may_skip = is_lazy and all(each.is_floating_point for each in self.dtypes.values())  # no rule checks an index
        mode = Counting(weights := self.weights(), dtype or self.dtype, spoils_orders, may_skip)
        dtypes = {name: dtype for name, own in self.dtypes.items() if dtype and own is self.dtype}
        others = {id(x): Wide(weights[id(x)], dtype) for x in self.state.tensors if dtype and x.dtype is self.dtype}
        try:
            self.dry_run(arguments)
            given = change(self.tensors(arguments, dtypes))
            with torch.no_grad(), mode.running():
                results = self.results(given, others)
            found: Sequence[Array] = [*map(taken, results)]
        except Exception as error:
            if mode.has_skipped and not mode.has_misfit:
                return in_full()
            frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
            text = f"{type(error).__name__}: {str(error).strip():.300}{at_line(frames)}"
            return Run(error=text, progress=(mode.steps, *[line for file, line in frames if is_users(file)][:1]))
        if mode.needs_values:
            return in_full()
        found = Deferred([tuple(y.shape) for y in results], in_full) if mode.has_skipped else found
        self.functions = self.functions or mode.functions
        mode.work[STEPS] = _STEP * mode.steps
        mode.work["weights"] = sum(x.numel() for x in self.state.tensors) // _WEIGHTS_AN_ELEMENT
        return Run(found, progress=(mode.steps,), work=mode.work, dtypes=[name_of_dtype(y.dtype) for y in results])

    def settle(self, arguments: Mapping[str, Any]) -> None:
        """Find out what it writes to. Raises UsageError if it fails on these arguments, or is random."""
        given = self.tensors(arguments)
        buffers = [id(x) for x in self.state.tensors if not isinstance(x, torch.nn.Parameter)]
        self.restless, self.changed, self.left = buffers, (), ()
        if not (run := self.attempt(arguments)):
            raise UsageError(f"the reference fails on its example: {run.error}")
        with torch.no_grad(), (mode := self.plain()).running():
            returned = self._returned(given)
            results = results_in(returned)
        was = self.weights()
        self.restless = [
            key for key in buffers if not torch.equal(was[key].nan_to_num(), mode.weights[key].nan_to_num())
        ]
        before = self.tensors(arguments)
        self.changed = [
            name
            for name in self.dtypes
            if given[name] is not None
            and (given[name]._version or not np.array_equal(taken(given[name]), taken(before[name]), equal_nan=True))
        ]
        self.left = [name for name in self.changed if not any(y is given[name] for y in results)]
        parts = returned if isinstance(returned, list | tuple) else [returned] * (returned is not None)
        self.is_flat = len(parts) == len(results) and all(a is b for a, b in zip(parts, results, strict=False))
        self.is_tuple = len(results) + len(self.left) > 1 or (self.is_flat and parts is returned)
        if not results and not self.left:
            raise UsageError("the reference returns nothing, and changes no argument")
        run = self.attempt(arguments) if self.left else run  # those are now among its results
        if not self.is_repeatable(arguments, run):
            raise UsageError(
                "the reference is random, or keeps state: two calls with the same arguments give different results. "
                "Call .eval() on a module with dropout, or make the random numbers an argument"
            )
        sorts = any(name_of(function) in SORTS for function in self.functions)
        self.uses_orders = sorts and not self.attempt(arguments, spoils_orders=True).is_like(run)

    def is_repeatable(self, arguments: Mapping[str, Any], first: Run) -> bool:
        """Dropout may drop nothing from a few elements, but then it has still drawn numbers."""
        state = torch.get_rng_state()
        return first.is_like(self.attempt(arguments)) and torch.equal(state, torch.get_rng_state())

    def is_polynomial(self, run: Run | None = None) -> bool:
        return all(family_of(each) in _POLYNOMIAL or name_of(each) in ("sum", "mul") for each in self.functions)


def as_arrays(example: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor on the device "meta" has no values, and may be too large to be given any."""

    def array(x: torch.Tensor) -> Array:
        return np.broadcast_to(as_array(torch.full((), 0.5).to(x.dtype)), x.shape) if x.is_meta else as_array(x)

    return {name: array(x) if isinstance(x, torch.Tensor) else x for name, x in example.items()}
