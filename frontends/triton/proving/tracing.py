"""One run of the unmodified launcher on tensors whose sizes are symbols: what it does, and for which sizes."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import torch
import triton
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.compiler.errors import CompilationError

from opsem.frontends.torch.rules import values
from opsem.frontends.torch.sizes import term_of
from opsem.frontends.torch.tracing import quietly
from opsem.frontends.triton.device import OnCpu, replaced
from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.launches import Launches, Variant, three_axes
from opsem.frontends.triton.lowering import lowerer_of
from opsem.frontends.triton.proving.domain import CallDomain, Sizes
from opsem.frontends.triton.proving.events import Event, Launched, Operation, Path, View, lowered
from opsem.frontends.triton.proving.symbols import at_least, below, product, symbol, total
from opsem.spec import Expr
from opsem.spec.simplify import implies, op, simplify
from opsem.spec.terms import ONE, ZERO, Kind, Term, conjuncts, const

_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_PACKING = ("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full")
"""These surely give the strides of a contiguous tensor, on axes of size 1 too."""
_STRIDING = (torch.as_strided, torch.Tensor.as_strided)
_MOST_LAUNCHES = 24
_LARGEST_POWER = 40


@dataclass
class _Seen:
    """A tensor as it was at some moment."""

    storage: int
    sizes: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype


@dataclass
class Unknowns:
    """What a launcher's path may depend on beside its arguments. They are shared by all of its paths."""

    powers: dict[Term, Term] = field(default_factory=dict)
    """Each result of `next_power_of_2`, with its argument."""
    spare: dict[Term, Term] = field(default_factory=dict)
    """What the stride of an axis may differ by, with its size: PyTorch gives an axis of size 1 any stride."""
    read: dict[Term, None] = field(default_factory=dict)
    """The integers that it has read out of tensors."""
    compiled: set[Term] = field(default_factory=set)
    """The sizes for each value of which Triton compiles another kernel."""

    def facts(self) -> Iterator[Term]:
        for power, size in self.powers.items():
            yield at_least(power, ONE)
            yield at_least(power, size)
        for spare, size in self.spare.items():
            yield op(Kind.OR, op(Kind.EQ, size, ONE), op(Kind.EQ, spare, ZERO))

    def further_facts(self, are_listed: bool = True) -> Iterator[Term]:
        """Those that a proof seldom needs. If `are_listed`, also which numbers are powers of two."""
        for power, size in self.powers.items():
            yield implies(at_least(size, ONE), below(power, total([size, size])))
            choices = [op(Kind.EQ, power, const(1 << k)) for k in range(_LARGEST_POWER)]
            if are_listed:
                yield op(Kind.OR, *choices, at_least(power, const(1 << _LARGEST_POWER)))


@dataclass(eq=False)
class _BitLength:
    """In `1 << (n - 1).bit_length()`, which is a launcher's own `next_power_of_2(n)`. It has no other use."""

    number: Any
    next_power: Callable[[Any], Any]

    def __rlshift__(self, one: int) -> Any:
        return one * self.next_power(1 - self.number if self.number < 0 else 1 + self.number)

    def __rpow__(self, two: int) -> Any:
        return 1 << self if two == 2 else NotImplemented

    def __bool__(self) -> bool:
        return bool(self.number != 0)

    def __eq__(self, other: object) -> bool:
        raise TypeError("the length in bits of a size cannot be compared")


class Tracer(Launches):
    def __init__(self, domain: CallDomain, unknowns: Unknowns, hints: Sizes, variant: Variant) -> None:
        """`hints` say which way each of the launcher's tests goes."""
        super().__init__(variant)
        self._domain, self._unknowns, self._hints = domain, unknowns, dict(hints)
        self._environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._symbols: dict[Any, Expr] = {}
        self._made: dict[Term, Any] = {}
        self._events: list[Callable[[], Event]] = []
        """Each is made at the end, when it is known which sizes this path has made equal."""
        self._storages: dict[int, tuple[int, Any]] = {}
        self._exact: list[Any] = []
        """The tensors whose every stride is known."""
        self._reads = self._launches = 0
        self._stop: Unsupported | None = None
        """It is kept here too, as a launcher may catch it."""

    def path(self, launcher: Callable[..., Any]) -> Path:
        domain, error, returned = self._domain, None, None
        with quietly(), FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True):
            given = {name: self._input(name) for name in domain.inputs}
            inputs = {name: self._seen(x) for name, x in given.items()}
            with self.caught(), self._powers_caught(), _symbolic_len(), _Functions(self), _Operations(self):
                try:
                    returned = launcher(*[given.get(name, value) for name, value in domain.example.items()])
                except Exception as raised:
                    error = raised
            results = [self._seen(x) for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]
        if self._stop:
            raise self._stop
        environment = self._environment
        guards = [guard.expr for guard in environment.guards]
        guards += [each.expr for asserts in environment.deferred_runtime_asserts.values() for each in asserts]
        claims = [*map(self._term, guards)]
        claims += [op(Kind.EQ, self._term(old), self._term(new)) for old, new in environment.replacements.items()]
        events = [] if error else [event() for event in self._events]
        return Path(
            conjuncts(*claims),
            self._hints,
            self._plain(inputs),
            events,
            self._plain(results),
            error,
            self.variant.config,
            self.chosen,
        )

    def refuse(self, what: str) -> NoReturn:
        self._stop = Unsupported(what)
        raise self._stop

    def _term(self, expression: Any) -> Term:
        try:
            return simplify(term_of(expression, self._symbols).term)
        except values.Unsupported as error:
            self.refuse(f"a launcher {error}")

    def _plain(self, value: Any) -> Any:
        """With terms for symbols, and views for tensors."""

        def leaf(part: Any) -> Any:
            if isinstance(part, _Seen):
                numbers = [self._plain(n) for n in (*part.sizes, *part.strides, part.offset)]
                *terms, offset = [n if isinstance(n, Term) else const(n) for n in numbers]
                rank = len(part.sizes)
                return View(part.storage, tuple(terms[:rank]), tuple(terms[rank:]), offset, part.dtype)
            if isinstance(part, (*_SYMBOLIC, torch.SymBool)):
                term = self._term(part.node.expr)
                return term.payload if term.kind is Kind.CONST else term
            return part

        return tree_map(leaf, value)

    def _integer(self, unknown: Term, least: int | None = None) -> Any:
        if unknown.kind is Kind.CONST:
            return unknown.payload
        if unknown.kind is Kind.MUL:
            first, *rest = unknown.args
            return self._integer(first) * self._integer(product(rest))
        if unknown not in self._made:
            hint, source = self._hints.setdefault(unknown, 0), ConstantSource(f"s{len(self._made)}")
            made = self._environment.create_symbol(
                hint, source, DimDynamic.DYNAMIC, positive=least == 1 or None, do_not_specialize_zero_one=True
            )
            self._symbols[made] = Expr(unknown)
            self._made[unknown] = self._environment.create_symintnode(made, hint=hint, source=source)
            if least is not None:
                torch._check(self._made[unknown] >= least)
        return self._made[unknown]

    def _input(self, name: str) -> Any:
        given = self._domain.inputs[name]
        sizes = [self._integer(size, 1) for size in given.sizes]
        strides = [self._integer(stride, 0) for stride in given.strides]
        with self._environment.suppress_guards():
            made = torch.empty_strided(sizes, strides, dtype=given.example.dtype)
        made.requires_grad_(given.example.requires_grad)
        self._exact.append(made)
        return made

    def _seen(self, x: Any) -> _Seen:
        storage = x.untyped_storage()
        number = self._storages.setdefault(storage._cdata, (len(self._storages), storage))[0]
        return _Seen(number, tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)

    def _all_seen(self, value: Any) -> Any:
        return tree_map(lambda part: self._seen(part) if isinstance(part, torch.Tensor) else part, value)

    @contextlib.contextmanager
    def _powers_caught(self) -> Iterator[None]:
        usual = triton.next_power_of_2.fn

        def next_power(n: Any) -> Any:
            if not isinstance(n, torch.SymInt) or n.node.expr.is_number or not n >= 1:
                return usual(int(n))
            size = self._plain(n)
            power = symbol(f"next_power_of_2({size})")
            self._unknowns.powers[power], self._hints[power] = size, usual(n.node.hint)
            return self._integer(power, 1)

        with (
            replaced(triton.next_power_of_2, {"fn": next_power}),
            replaced(torch.SymInt, {"bit_length": lambda n: _BitLength(n, next_power)}),
        ):
            yield

    def strides(self, x: Any) -> tuple[Any, ...]:
        """As the launcher is told them. Tracing and a real run may differ on an axis of size 1."""
        if any(x is known for known in self._exact):
            return tuple(x.stride())
        found: list[Any] = []
        for size, stride in zip(x.shape, x.stride(), strict=True):
            if not statically_known_true(size > 1):
                own = self._plain(size)
                spare = symbol(f"spare stride {self._seen(x).storage}.{len(found)} of {own}")
                self._unknowns.spare[spare] = own if isinstance(own, Term) else const(own)
                stride = stride + self._integer(spare)
            found.append(stride)
        return tuple(found)

    def read_out(self, x: Any) -> Any:
        """Whatever a tensor holds, every path is followed."""
        if x.dtype.is_floating_point:
            self.refuse("a launcher that reads a float out of a tensor")
        self._reads += 1
        unknown = symbol(f"item {self._reads}")
        self._unknowns.read[unknown] = None
        return self._integer(unknown) != 0 if x.dtype is torch.bool else self._integer(unknown)

    def operation(self, function: Any, args: Any, options: Any, result: Any) -> None:
        seen = self._all_seen((args, options, result))
        self._events.append(lambda: Operation(function, *self._plain(seen)))
        if function._schema.name.removeprefix("aten::") in _PACKING:
            self._exact.append(result)

    def launch(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        self._launches += 1
        if self._launches > _MOST_LAUNCHES:
            self.refuse(f"a launcher with more than {_MOST_LAUNCHES} launches")
        args, keywords = tree_map(_as_passed, (args, keywords))
        named = {name: value for name, value in keywords.items() if name in function.arg_names}
        bound = function.signature.bind(*args, **named)
        bound.apply_defaults()
        with torch._C.DisableTorchFunction():
            arguments = self._compilable(function, self._all_seen(dict(bound.arguments)))
        sizes = three_axes(grid, dict(bound.arguments))
        if any(isinstance(size, float | torch.SymFloat) for size in sizes):
            raise TypeError(f"the grid of {function.__name__} has a float")
        restored = self.restored
        self._events.append(lambda: Launched(function, self._plain(arguments), self._plain(sizes), restored))

    def _compilable(self, function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """A `constexpr` that is a size is read as an ordinary argument, or else this path is for one value of it."""
        for name in [p.name for p in function.params if p.is_constexpr and isinstance(arguments[p.name], tuple | list)]:
            arguments[name] = tree_map(_as_number, arguments[name])
        constant = [p.name for p in function.params if p.is_constexpr and isinstance(arguments[p.name], _SYMBOLIC)]
        plain, powers = self._plain(arguments), {power: self._hints.get(power, 1) for power in self._unknowns.powers}
        varying = [name for name in constant if isinstance(plain[name], Term) and not plain[name].free <= {*powers}]
        lowerer_of(function)
        while varying:
            with contextlib.suppress(CompilationError):
                lowered(Launched(function, self._plain(arguments), []), powers)
                break
            # The one to fix is the first without which the others compile, or else just the first.
            name = next((k for k in varying if self._compiles(function, arguments, k, powers)), varying[0])
            self._unknowns.compiled |= plain[name].free
            arguments[name] = _as_number(arguments[name])
            varying.remove(name)
        return arguments

    def _compiles(self, function: Any, arguments: dict[str, Any], fixed: str, powers: Sizes) -> bool:
        with contextlib.suppress(CompilationError):
            lowered(Launched(function, self._plain(arguments) | {fixed: arguments[fixed].node.hint}, []), powers)
            return True
        return False


def _as_number(value: Any) -> Any:
    """The path is then for this value alone."""
    if not isinstance(value, _SYMBOLIC):
        return value
    plain: Any = type(value.node.hint)
    return plain(value)


def _as_passed(value: Any) -> Any:
    """With no symbol hidden inside an object."""
    inner = tree_leaves(value.value) if isinstance(value, triton.language.constexpr) else ()
    if any(isinstance(part, (*_SYMBOLIC, torch.SymBool, torch.Size)) for part in inner):
        return tree_map(_as_passed, value.value)
    if isinstance(value, torch.Size):
        return (*value,)
    return bool(value) if isinstance(value, torch.SymBool) else value


def _is_launchers(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(("torch.", "opsem."))


def _symbolic_len() -> contextlib.AbstractContextManager[None]:
    """Python's `len` gives only an int, which would tie a path to one size."""
    usual = builtins.len

    def length(x: Any) -> Any:
        is_symbolic = type(x) is FakeTensor and x.ndim and _is_launchers(sys._getframe(1))
        return x.shape[0] if is_symbolic else usual(x)

    return replaced(builtins, {"len": length})


class _Functions(OnCpu):
    """What the launcher asks of a tensor's layout."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(lambda *_: None)
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if function is torch.Tensor.stride and _is_launchers(sys._getframe(1)):
            axes = [*args[1:], *(options or {}).values()]
            strides = self._tracer.strides(args[0])
            return strides[axes[0]] if axes and axes[0] is not None else strides
        is_placed = function in _STRIDING and (len(args) > 3 or "storage_offset" in (options or {}))
        if (function is torch.Tensor.storage_offset or is_placed) and _is_launchers(sys._getframe(1)):
            self._tracer.refuse("a launcher that uses a tensor's offset in its storage")
        if function is torch.Tensor.contiguous and len(args) == 1 and not options:
            # To ask whether it is would multiply the paths. `events.Operation.may_alias` allows for the difference.
            return args[0] if _is_surely_contiguous(args[0]) else args[0].clone(memory_format=torch.contiguous_format)
        return super().__torch_function__(function, types, args, options)


def _is_surely_contiguous(x: Any) -> bool:
    step = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step *= size
    return True


class _Operations(TorchDispatchMode):
    """What PyTorch does between the launches."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        tracer, options = self._tracer, options or {}
        with torch._C.DisableTorchFunction():
            if function is torch.ops.aten._local_scalar_dense.default:
                result = tracer.read_out(args[0])
            elif function is torch.ops.aten.equal.default:
                result = bool(tracer.read_out(torch.empty((), dtype=torch.bool)))
            else:
                result = function(*args, **options)
            if function.namespace != "prim":
                tracer.operation(function, args, options, result)
        return result
