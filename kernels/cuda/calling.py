"""A compiled operator on arrays that live on a GPU. The host sees only their shapes, until something goes wrong."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opsem.kernels.compiler.bodies import word_size
from opsem.kernels.compiler.lowering import lower
from opsem.kernels.compiler.nests import View, temporary
from opsem.kernels.compiler.planning import Compiled
from opsem.kernels.compiler.steps import NotCompiled, reads_data
from opsem.kernels.cuda import is_on_gpu
from opsem.kernels.cuda.device import Block, Home, Torch, cuda, window
from opsem.kernels.cuda.planner import Action, Memory, Planner
from opsem.kernels.cuda.updates import without_updates
from opsem.reference import Call, Program, evaluate
from opsem.reference.dtypes import INT64, is_values
from opsem.reference.plans import Plan
from opsem.reference.truths import hastened, split, surely
from opsem.spec import Operator, SpecError
from opsem.spec.conditions import definedness
from opsem.spec.patterns import conjuncts
from opsem.spec.simplify import op
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import FALSE, TRUE, Kind, Term, substitute
from opsem.spec.traces import Trace

_MOST_TAPES = 1 << 10


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)([_mapped(function, each) for each in value]) if type(value) in (list, tuple) else function(value)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        yield from (leaf for each in value for leaf in _leaves(each))
    else:
        yield value


@cache
def _static_truths(plan: Plan, functions: tuple[tuple[Term, Term], ...]) -> list[Program]:
    """The requirements on sizes; a quick reason why the results are defined; and the whole of that question."""
    required = [part for _, term in plan.requirements for part in conjuncts(split(term))]

    def static(parts: Any) -> Term:
        return op(Kind.AND, TRUE, *[part for part in parts if not reads_data(part)])

    needed, defined = static(required), TRUE
    if needed is not FALSE and not plan.is_proved:
        stated = *[each.condition for each in plan.trace.requirements], *plan.trace.results
        claim = definedness(tuple(substitute(term, dict(functions)) for term in stated))
        defined = static(conjuncts(split(plan.ranked.fix(claim), frozenset(required))))
    return [Program(plan.trace.variables, [truth]) for truth in (needed, surely(defined), hastened(defined))]


class _Outlined(Call):
    """A call whose tensors have no entries. The kernels check what depends on those."""

    def run(self, program: Program, *more: Any) -> tuple[Any, ...]:
        functions = [pair for pair in zip(self.trace.variables, self.layout, strict=True) if isinstance(pair[1], Term)]
        required, is_sure, is_defined = _static_truths(self.plan, tuple(functions))
        if not (super().run(required)[0] and (super().run(is_sure)[0] or super().run(is_defined)[0])):
            raise NotCompiled("the sizes break a requirement")
        return (True,)


class _Tape(NamedTuple):
    inputs: list[View]
    work: list[Any]
    endings: list[Action]
    is_tuple: bool

    def results(self, memory: Memory) -> Any:
        memory.check()
        found = tuple([ending(memory) for ending in self.endings])
        return found if self.is_tuple else found[0]


class Caller:
    def __init__(self, op: Operator, is_proved: Callable[[Trace], bool]) -> None:
        self.op, self.is_proved = op, is_proved
        self._compiled: dict[Any, Compiled] = {}
        self._tapes: dict[str, _Tape] = {}

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        out = options.pop("out", None) if "out" not in self.op.signature.parameters else None
        home = self.home(*args, *options.values(), out)
        with home.entered():
            given = _Arguments(home, args, options)
            try:
                result = self._run(given)
            except (NotCompiled, SpecError, OverflowError):  # the reference knows the error, or else the result
                result = _mapped(lambda array: _moved(home, array), given.on_host(evaluate, self.op))
            return result if out is None else self._copied(home, result, out)

    def why_not(self, /, *args: Any, **options: Any) -> str | None:
        with (home := self.home(*args, *options.values())).entered():
            try:
                self._run(given := _Arguments(home, args, options))
            except (NotCompiled, SpecError, OverflowError) as reason:
                given.on_host(Call, self.op)
                return str(reason)
        return None

    @staticmethod
    def home(*values: Any) -> Home:
        arrays = list(filter(is_on_gpu, _leaves(values)))
        return Torch(arrays) if all(hasattr(array, "is_cuda") for array in arrays) else Home()

    @np.errstate(all="ignore")
    def _run(self, given: _Arguments) -> Any:
        for view, block in given.blocks.items():
            if view.dtype.hasobject or any(n % word_size(view.dtype) for n in (block.address, *view.strides)):
                raise NotCompiled("an array is not aligned")
        if tape := self._tapes.get(key := given.key()):
            memory = Memory(given.home, dict(zip(tape.inputs, given.blocks.values(), strict=True)))
            for work in tape.work:
                memory.do(work)
            return tape.results(memory)
        memory = Memory(given.home, dict(given.blocks))
        call, views = self._outlined(given, memory)
        dtypes = {
            k: (each[0].dtype if each else call.dtype) if type(each) is list else each.dtype
            for k, each in views.items()
        }
        if (kind := (call.trace, call.layout, call.dtype, *dtypes.values())) not in self._compiled:
            self._compiled[kind] = Compiled(without_updates(lower(call, dtypes, lambda: self.is_proved(call.trace))))
        planner = Planner(self._compiled[kind], call.values, views, memory)
        tape = _Tape(list(given.blocks), planner.tape, planner.endings(), call.trace.is_tuple)
        if (
            key
            and not (planner.has_fetched or given.has_downloaded)
            and given.blocks.keys() >= {*_leaves([*views.values()])}
        ):
            if len(self._tapes) >= _MOST_TAPES:
                self._tapes.clear()
            self._tapes[key] = tape
        return tape.results(memory)

    def _outlined(self, given: _Arguments, memory: Memory) -> tuple[Call, dict[Term, Any]]:
        """The call, and the view of each tensor. One that was passed from the host is copied to the device."""
        named = dict(zip(self.op.signature.parameters, given.args, strict=False)) | given.options
        sorts = {each.name: each.type.sort for each in self.op.parameters if each.type}

        def outlined(name: str, value: Any) -> Any:
            sort = sorts.get(name)
            is_list = sort is not None and sort.is_seq and sort.element.is_tensor and type(value) in (list, tuple)
            if is_list:
                return [_outline(each) if type(each) is View else given.downloaded(each) for each in value]
            if type(value) is not View or sort is None or not sort.is_tensor:
                return given.downloaded(value)
            return _outline(value, INT64 if sort is tensor_of(INT) and value.dtype.kind in "iu" else None)

        def placed(passed: Any, array: Any) -> View:
            if array.dtype.hasobject or not array.itemsize:
                raise NotCompiled("the entries are Python objects")
            if type(passed) is View and array.size:
                if array.dtype not in (passed.dtype, INT64):
                    raise NotCompiled("an argument must be converted")
                return passed
            memory.blocks[view := temporary(array.shape, array.dtype)] = given.home.uploaded(array)
            return view

        if len(named) < len(given.args) + len(given.options):
            raise NotCompiled("the arguments do not match the parameters")
        values = [outlined(*each) for each in named.items()]
        call = _Outlined(
            self.op, *values[: len(given.args)], **dict(zip(given.options, values[len(given.args) :], strict=True))
        )
        views: dict[Term, Any] = {}
        for variable, value in zip(call.trace.variables, call.values, strict=True):
            if type(value) is list:
                views[variable] = [*map(placed, named[variable.payload], value)]
            elif variable.sort.is_tensor or is_values(variable):
                views[variable] = placed(named.get(variable.payload) if variable.sort.is_tensor else None, value)
        return call, views

    def _copied(self, home: Home, result: Any, out: Any) -> Any:
        def forms(value: Any) -> Any:
            views = [home.opened(each)[0] if is_on_gpu(each) else None for each in _leaves(value)]
            return [view and f"{view.dtype} with shape {tuple(view.shape)}" for view in views]

        if forms(out) != forms(result):
            raise SpecError(f"{self.op.name}: out must be on the GPU, and hold {', and '.join(forms(result))}")
        for target, source in zip(_leaves(out), _leaves(result), strict=True):
            home.copy(source, target)
        return out


def _outline(view: View, dtype: Any = None) -> Any:
    return np.broadcast_to(np.zeros((), view.dtype if dtype is None else dtype), view.shape)


def _moved(home: Home, array: Any) -> Any:
    return home.handed(home.uploaded(array), 0, array.shape, array.dtype)


class _Arguments:
    """With a view in place of each array on the device."""

    def __init__(self, home: Home, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.home, self.blocks = home, dict[View, Block]()
        self.args = _mapped(self._opened, args)
        self.options = {name: _mapped(self._opened, value) for name, value in options.items()}
        self.has_downloaded = False

    def _opened(self, value: Any) -> Any:
        if not is_on_gpu(value):
            return value
        view, self.blocks[view] = self.home.opened(value)
        return view

    def downloaded(self, value: Any) -> Any:
        def one(each: Any) -> Any:
            self.has_downloaded |= type(each) is View
            return self.home.downloaded(each, self.blocks[each]) if type(each) is View else each

        return _mapped(one, value)

    def on_host(self, function: Callable[..., Any], op: Operator) -> Any:
        return function(op, *self.downloaded(self.args), **{k: self.downloaded(v) for k, v in self.options.items()})

    def key(self) -> str:
        """All that a tape depends on, or nothing if an argument is more than its text."""
        is_plain = all(
            type(each) in (View, int, float, bool, str, type(None))
            for each in _leaves([self.args, *self.options.values()])
        )
        return repr((type(self.home), self.home.multiplies, self.args, self.options)) if is_plain else ""


class ThroughDevice:
    """A kernel on NumPy's arrays. Each goes to the GPU and back with all the memory that it is a view of."""

    def __init__(self, kernel: Callable[..., Any], device: str) -> None:
        if not (named := re.fullmatch(r"cuda(?::(\d+))?", device)):
            raise ValueError(f"compiled kernels run on cpu or cuda, not {device!r}")
        self.kernel, self.number, self.__name__ = kernel, int(named[1] or 0), f"opsem on {device}"
        if not cuda.is_available() or self.number >= len(cuda.gpus):
            raise ValueError(f"this machine has no GPU {device!r}; with NUMBA_ENABLE_CUDASIM=1, Numba simulates one")

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        home, roots = Home(), dict[int, tuple[Any, Block]]()

        def there(array: Any) -> Any:
            if type(array) is not np.ndarray:
                return array
            if not (isinstance(root := array.base, np.ndarray) and root.flags.c_contiguous):
                root = array = array if array.flags.c_contiguous else array.copy()
            _, block = roots[id(root)] = roots.get(id(root)) or (root, home.uploaded(root))
            return window(block, array.ctypes.data - root.ctypes.data, array.shape, array.dtype, array.strides)

        with cuda.gpus[self.number]:
            result = self.kernel(*_mapped(there, args), **{k: _mapped(there, each) for k, each in options.items()})
            for root, block in roots.values():
                if root.flags.writeable:
                    root[...] = home.downloaded(temporary(root.shape, root.dtype), block)
            return _mapped(lambda each: home.downloaded(*home.opened(each)) if is_on_gpu(each) else each, result)
