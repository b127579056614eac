"""Everything that a user can say about a check. docs/check-options.md describes each field."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np

from opsem.differential.conventions import Convention, resolved
from opsem.differential.dtypes import FLOAT8, dtype_named
from opsem.differential.efforts import EFFORTS
from opsem.differential.errors import UsageError, known_names
from opsem.differential.generating.domain import Domain, is_tensor
from opsem.differential.operators import forward_of, probed_of
from opsem.differential.running.layouts import LAYOUTS
from opsem.differential.running.libraries import LIBRARIES
from opsem.reference.bounds.units import PRECISIONS
from opsem.spec import Operator
from opsem.spec.errors import did_you_mean
from opsem.spec.primitives import FLOAT_DTYPES, INTEGER_DTYPES
from opsem.spec.simplify import MOST_AXES

DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES, "bool")
_MAPPINGS = {
    "dtype_of": '{"weight": "float32"}',
    "build": '{"x": lambda x: abs(x)}',
    "fixed": '{"axis": -1}',
    "sizes": '{"q": (..., 64)}',
}


@dataclass
class Settings:
    dtypes: Sequence[Any] = ("float32",)
    library: str = "numpy"
    effort: str = "standard"
    seed: int = 0

    device: str | None = None
    precision: str = "standard"
    gradients: bool = False
    out: bool = False
    inplace: Any = ()
    overwrites: Sequence[str] = ()
    dtype_of: Mapping[str, Any] = field(default_factory=dict)
    no_grad: Sequence[str] = ()
    build: Mapping[str, Callable[..., Any]] | Callable[..., Any] = field(default_factory=dict)

    ranks: Any = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    vary: Sequence[str] = ()
    layouts: Sequence[str] = tuple(LAYOUTS)
    index_dtypes: Sequence[Any] = ("int64",)
    min_size: int = 0
    max_size: int | None = None
    finite: bool = False
    requires: Callable[..., Any] | None = None
    shapes: Sequence[Any] = ()
    keep_equal: bool = False
    validation: bool = False

    isolate: bool = False
    timeout: float = 30.0
    seconds: float | None = None
    max_failures: int = 1
    save: str | os.PathLike[str] | None = "opsem-failures"

    def __post_init__(self) -> None:
        _one_of("library", self.library, LIBRARIES)
        _one_of("effort", self.effort, EFFORTS)
        _one_of("precision", self.precision, PRECISIONS)
        self._check_types()
        self._normalise()
        self._check_numbers()
        for name in ("dtypes", "index_dtypes", "layouts", "ranks"):
            if getattr(self, name) == []:
                raise UsageError(f"{name}: there is nothing in it that {self.library} can be tested with")
        if (self.out or self.inplace) and not LIBRARIES[self.library].is_mutable:
            raise UsageError(f"out, inplace: {self.library}'s arrays cannot be written to")
        if self.gradients and (self.library == "numpy" or self.out):
            raise UsageError('gradients: it needs library="torch" or "jax", and a kernel without out=')
        if self.validation and self.out:
            raise UsageError("validation: arguments that are not valid have no result, so there is no buffer for out=")

    def _check_types(self) -> None:
        for name, example in _MAPPINGS.items():
            if not (isinstance(value := getattr(self, name), Mapping) or (name == "build" and callable(value))):
                raise UsageError(f"{name}: it takes a dict, as in {name}={example}, not {value!r:.60}")
        if not (callable(self.build) or all(map(callable, self.build.values()))):
            raise UsageError("build: it takes a function for each argument; for one value, use fixed=")
        if self.requires is not None and not callable(self.requires):
            raise UsageError(f"requires: it takes a function, as in lambda x: x.rank == 2, not {self.requires!r:.60}")
        is_listed = isinstance(self.shapes, list | tuple)
        if not (is_listed and all(isinstance(each, Mapping | list | tuple) for each in self.shapes)):
            raise UsageError(f"shapes: it takes a list, as in shapes=[(8, 4096)], not {self.shapes!r:.60}")

    def _normalise(self) -> None:
        """Lists where one item may stand for a list, and names where a library's own dtype may stand for one."""
        self.dtypes = [_dtype("dtypes", dtype, DTYPES) for dtype in _several(self.dtypes)]
        self.index_dtypes = [_dtype("index_dtypes", dtype, INTEGER_DTYPES) for dtype in _several(self.index_dtypes)]
        self.dtype_of = {name: _dtype("dtype_of", dtype, (*DTYPES, *FLOAT8)) for name, dtype in self.dtype_of.items()}
        self.vary, self.overwrites, self.no_grad = map(_several, (self.vary, self.overwrites, self.no_grad))
        self.inplace = _several(self.inplace or ())
        wanted = LAYOUTS if self.layouts is None else [_one_of("layouts", k, LAYOUTS) for k in _several(self.layouts)]
        self.layouts = [layout for layout in wanted if layout in LIBRARIES[self.library].layouts]
        self.device = None if self.device is None else str(self.device)
        if isinstance(self.ranks, Mapping):
            self.ranks = {name: _several(ranks) for name, ranks in self.ranks.items()}
        elif self.ranks is not None:
            self.ranks = _several(self.ranks)

    def _check_numbers(self) -> None:
        for value in (self.timeout, self.max_failures, 1 if self.seconds is None else self.seconds):
            if not (isinstance(value, Real) and float(value) > 0):
                raise UsageError(f"timeout, seconds and max_failures must be positive, not {value!r}")
        sizes = self.min_size, self.min_size if self.max_size is None else self.max_size
        if not (all(isinstance(size, Integral) for size in sizes) and 0 <= sizes[0] <= sizes[1]):
            raise UsageError(f"min_size, max_size: they take whole numbers with 0 <= min_size <= max_size, not {sizes}")
        for rank in chain(*self.ranks.values()) if isinstance(self.ranks, Mapping) else self.ranks or ():
            if rank not in range(MOST_AXES + 1):
                raise UsageError(f"ranks: a rank is a whole number from 0 to {MOST_AXES}, not {rank!r}")

    @property
    def convention(self) -> Convention:
        """As it was asked for, before its names are held against an operator's."""
        return Convention(
            dtypes={name: dtype_named(dtype) for name, dtype in self.dtype_of.items()},
            inplace=self.inplace,
            overwrites=self.overwrites,
            no_grad=self.no_grad,
            build={None: self.build} if callable(self.build) else dict(self.build.items()),
            library=self.library,
            device=self.device,
        )

    def domains(self, op: Operator, is_autograd: bool = False) -> list[Domain]:
        """The one that cases are drawn from, and then one for each of the user's own shapes."""
        narrowed = self.ranks, self.fixed, self.vary, self.min_size, self.max_size, self.requires, self.sizes
        if self.keep_equal and not probed_of(op):
            raise UsageError("keep_equal: it keeps the equal axes of an example equal, so it needs example=")
        found = [Domain(resolved(self.convention, op, self.gradients, is_autograd), *narrowed, self.keep_equal)]
        own = forward_of(op)
        tensors = [parameter.name for parameter in op.parameters if is_tensor(parameter)]
        for given in self.shapes:
            if not isinstance(given, Mapping):
                each = given if given and isinstance(given[0], Sequence) else [given]
                names = [parameter.name for parameter in own.parameters if is_tensor(parameter)]
                if len(each) > len(names):
                    raise UsageError(
                        f"shapes: {given} has {len(each)} shapes, but {own.name} takes {len(names)} tensors"
                    )
                given = dict(zip(names, each, strict=False))
            known_names(op, "shapes", given)
            shapes = {name: tuple(value) for name, value in given.items() if name in tensors and value is not None}
            fixed = {**self.fixed, **{name: value for name, value in given.items() if name not in shapes}}
            found.append(
                replace(found[0], ranks=None, fixed=fixed, min_size=0, max_size=None, shapes=shapes, keep_equal=False)
            )
        return found


def settings_from(options: Mapping[str, Any], op: Operator | None = None) -> Settings:
    """An imported operator adds what it knows of how its kernels are called."""
    for name in options:
        if name in ("example", "also"):
            raise UsageError(f"{name}: it goes with a PyTorch function or module, and not with an operator")
        _one_of("an option", name, [each.name for each in fields(Settings)])
    settings = Settings(**options)
    if op is None or not (probed := probed_of(op)):
        return settings
    asked = {name: getattr(settings, name) for name in options}
    return Settings(**probed.usual_options(asked, forward_of(op) is not op))


def _several(value: Any) -> list[Any]:
    if type(value) is set:
        return sorted(value, key=str)
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _dtype(option: str, dtype: Any, known: Collection[str]) -> Any:
    is_scalar_type = isinstance(dtype, type) or hasattr(dtype, "dtype")  # np.float32, or jnp.float32
    return _one_of(option, str(np.dtype(dtype) if is_scalar_type else dtype).removeprefix("torch."), known)


def _one_of(what: str, name: Any, known: Collection[str]) -> Any:
    if name not in known:
        hint = did_you_mean(str(name), known) or f"; choose from {', '.join(known)}"
        raise UsageError(f"{what}: {name!r} is not known{hint}")
    return name
