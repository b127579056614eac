"""Catching the launches of a launcher, and choosing among an autotuner's configurations in its place."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from opsem.frontends.triton.device import pretended_gpu, replaced

GRID_LIMITS = (2**31 - 1, 65535, 65535)
"""CUDA's, for each axis."""
_MOST_COMBINATIONS = 16
"""Of the configurations of several autotuners. Beyond that, they go through theirs in step."""


@dataclass(frozen=True)
class Variant:
    """One of the ways in which a call may go on a GPU."""

    config: int = 0
    """Which configurations the autotuners pick: its digits are their numbers, the first autotuner's the lowest."""
    is_tuning: bool = False
    """Whether it is a first call, in which an autotuner times its configurations."""
    is_reversed: bool = False
    """Whether atomics take effect from the last program and lane to the first."""


class _Compiled:
    """What a launch returns. Launchers size their grids by it, and may launch it again."""

    n_regs, n_spills = 32, 0
    metadata = SimpleNamespace(shared=1024)

    def __init__(self, function: Any, keywords: dict[str, Any]) -> None:
        self._function, self._keywords = function, keywords

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any, stream: Any = None) -> Any:
            given = self._function.arg_names[: len(args)]
            return self._function[grid](*args, **{k: v for k, v in self._keywords.items() if k not in given})

        return launch


class Launches:
    """While `caught`, each launch goes to `launch`."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.configs = 1
        """How many values of `Variant.config` differ, in more than warps and stages."""
        self.has_all_combinations = True
        self._digits: dict[Any, int] = {}
        """What a step of each autotuner is worth in that number."""
        self.restored: Collection[str] | None = None
        """During a launch that a first call would tune: the parameters that the autotuner puts back between runs."""
        self.is_tuned = False
        self.chosen: dict[str, str] = {}
        """For each kernel with several."""

    def launch(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> _Compiled:
            for hook in function.pre_run_hooks:
                hook(*args, **keywords)
            if not warmup:
                self.launch(function, args, keywords, grid)
            return _Compiled(function, keywords)

        def tune(tuner: Any, /, *args: Any, **keywords: Any) -> Any:
            return self._tune(tuner, args, keywords)

        with pretended_gpu(), replaced(JITFunction, {"run": run}), replaced(Autotuner, {"run": tune}):
            yield

    def _tune(self, tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs
        distinct = _distinct(configs, tuner.arg_names)
        start = self.variant.config // self._digit(tuner, len(distinct)) % len(distinct)
        *others, last = distinct[start:] + distinct[:start]
        if len(configs) > 1:
            self.is_tuned, self.restored = True, {*tuner.restore_value, *tuner.reset_to_zero}
        try:
            if len(configs) > 1 and self.variant.is_tuning:
                _time(tuner, [*others, last], args, keywords)
            for config in others:
                with contextlib.suppress(CompileTimeAssertionFailure):  # as the autotuner does
                    return self._run_chosen(tuner, config, args, keywords)
            return self._run_chosen(tuner, last, args, keywords)
        finally:
            self.restored = None

    def _digit(self, tuner: Any, count: int) -> int:
        if tuner not in self._digits:
            is_affordable = min(self.configs, count) == 1 or self.configs * count <= _MOST_COMBINATIONS
            self._digits[tuner] = self.configs if is_affordable else 1
            self.has_all_combinations &= is_affordable
        self.configs = max(self.configs, self._digits[tuner] * count)
        return self._digits[tuner]

    def _run_chosen(self, tuner: Any, config: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tuner.best_config = config
        if self.restored is not None:
            self.chosen[tuner.base_fn.__name__] = ", ".join(f"{k}={v}" for k, v in config.all_kwargs().items())
        if config.pre_hook:
            config.pre_hook({**tuner.nargs, **keywords, **config.all_kwargs()})
        return tuner.fn.run(*args, **keywords, **config.all_kwargs())


def _time(tuner: Any, configs: Sequence[Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """An autotuner runs every configuration many times. One run of each shows what is not put back after it."""
    for config in configs:
        named = {**tuner.nargs, **keywords, **config.all_kwargs()}
        if config.pre_hook:
            config.pre_hook(named)
        tuner.pre_hook(named)
        with contextlib.suppress(CompileTimeAssertionFailure):
            tuner.fn.run(*args, **keywords, **config.all_kwargs())
        tuner.post_hook(named, exception=None)
    tuner.pre_hook(named, reset_only=True)


def _distinct(configs: Sequence[Any], parameters: Sequence[str]) -> list[Any]:
    """Warps and stages change no value, unless the kernel has a parameter of that name."""
    found: dict[str, Any] = {}
    for config in configs:
        seen = {name: value for name, value in config.all_kwargs().items() if name in parameters}
        found.setdefault(repr((seen, config.pre_hook)), config)
    return [*found.values()]


def three_axes(grid: Any, arguments: dict[str, Any]) -> list[Any]:
    sizes = [*(grid(arguments) if callable(grid) else grid)]
    return [*sizes, 1, 1][:3]
