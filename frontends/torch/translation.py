"""A traced graph as an operator of its tensors, which does not yet say what its sizes have to meet."""

import dataclasses
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from opsem.differential.dtypes import is_half
from opsem.frontends.torch.modules import weight_name
from opsem.frontends.torch.rounding import Family, family_of
from opsem.frontends.torch.rules import applied_rule, rule_for
from opsem.frontends.torch.rules.values import (
    Result,
    Unsupported,
    Value,
    as_value,
    reads,
    same_shape,
    sort_of,
    with_axis,
)
from opsem.frontends.torch.signatures import parameter_for, typed
from opsem.frontends.torch.sizes import Sizes
from opsem.frontends.torch.tracing import is_random, line_of, name_of, refusal
from opsem.frontends.torch.widening import name_of_dtype
from opsem.spec import Expr, Operator, cast, implies, require, tensor
from opsem.spec.primitives import FLOAT_DTYPES, integer_range
from opsem.spec.simplify import call, op, over, replace, simplify
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import ZERO, Kind, Term, conjuncts, const, subterms, variable
from opsem.spec.traces import Recorder, Requirement, Trace, recording

ASSUMED = "the reference assumes it"
_MOST_SUMS, _MOST_OPERATIONS = 6, 120
"""The time to plan a formula's bound grows quickly with the sums in it, and beyond a few the bound says nothing."""
_SUMMING = (Family.PRODUCT, Family.SOFTMAX, Family.OTHER)


def _ancestors(nodes: Sequence[Node]) -> set[Node]:
    found, waiting = set(), [*nodes]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if _is_tensors(node) else []
    return found


def _is_tensors(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


class Translation(Operator):
    """Its parameters are the reference's tensors, and then the weights that it reads."""

    def __init__(self, name: str, program: ExportedProgram, examples: Mapping[str, Any], dtype: Any) -> None:
        """`dtype` is the one that the example's values have, and that an operator leaves open."""
        super().__init__(self._translated)
        self.name, self.program, self.examples, self.dtype = name, program, examples, dtype
        nodes = {node.name: node for node in program.graph.nodes}
        inputs, outputs = program.graph_signature.input_specs, program.graph_signature.output_specs
        given = [nodes[spec.arg.name] for spec in inputs if spec.kind is InputKind.USER_INPUT]
        self.inputs = dict(zip(given, examples, strict=True))
        self._read_outputs(nodes, outputs)
        self.needed = _ancestors(self.outputs)
        stored = {**program.state_dict, **program.constants}
        self.held = {
            nodes[s.arg.name]: stored[s.target] for s in inputs if s.target and nodes[s.arg.name] in self.needed
        }
        self.weights: dict[str, Any] = {}
        self.held_as: dict[str, Any] = {}
        """For each weight, the very tensor that the reference reads."""
        for spec in [spec for spec in inputs if spec.target and nodes[spec.arg.name] in self.needed]:
            self._hold(nodes[spec.arg.name], str(spec.target), [output.target for output in outputs])
        self.parameters = tuple(parameter_for(*each) for each in {**examples, **self.weights}.items())
        self.casts: Sequence[str | None] = [None] * len(self.outputs)
        """For each result, its dtype if that does not follow the arguments'."""
        self.guards: dict[Term, Requirement | None] = {}
        """What tracing assumed of the sizes. None stands for what may not be needed."""
        self.least: dict[Term, int] = {}
        """For each axis that varies, the size below which tracing says nothing."""
        self.axes: dict[Term, Any] = {}
        """For each axis of a parameter, its size: a number, or a formula in the axes that vary."""
        self.rounds = False
        """Whether it rounds to a half precision that the arguments do not have."""

    @cached_property
    def sorts(self) -> bool:
        """Its formula compares every pair of elements, which the reference does not."""
        return any(re.search("sort|topk|median|kthvalue", str(node.target)) for node in self.needed)

    def is_short(self, is_gradient: bool) -> bool:
        """Whether its bound is worth planning. A gradient has about twice the sums of its operator."""
        operations = [node.target for node in self.needed if isinstance(node.target, torch._ops.OpOverload)]
        operations = [each for each in operations if not each.is_view]
        sums = sum(1 + 2 * ("attention" in str(each)) for each in operations if family_of(each) in _SUMMING)
        return len(operations) <= _MOST_OPERATIONS and sums * (1 + is_gradient / 2) <= _MOST_SUMS

    def _read_outputs(self, nodes: Mapping[str, Node], outputs: Sequence[Any]) -> None:
        """An argument that is changed and not returned is a further result."""
        returned = [spec.arg for spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
        returned = [] if [getattr(each, "value", each) for each in returned] == [None] else returned
        structure = self.program.call_spec.out_spec
        is_flat = structure.type is not dict and structure.num_nodes <= structure.num_leaves + 1
        if not is_flat or not all(each.name in nodes and _is_tensors(nodes[each.name]) for each in returned):
            raise refusal(self.name, "it has to return a tensor, a tuple of tensors, or nothing", "")
        changed = {
            self.inputs[nodes[spec.target]]: nodes[spec.arg.name]
            for spec in outputs
            if spec.kind is OutputKind.USER_INPUT_MUTATION
        }
        self.outputs = [nodes[each.name] for each in returned]
        self.changed, self.left = [*changed], [name for name, node in changed.items() if node not in self.outputs]
        self.outputs += [changed[name] for name in self.left]
        self.is_tuple = len(self.outputs) > 1 or (bool(returned) and not structure.is_leaf())
        if not self.outputs:
            raise refusal(self.name, "it returns nothing and changes no argument", "")

    def results_of(self, function: Callable[..., Any], tensors: Mapping[str, Any]) -> list[Any]:
        """What the reference gives or leaves behind, in the order of our results."""
        returned = [x for x in tree_leaves(function(*tensors.values())) if x is not None]
        return [*returned, *[tensors[name] for name in self.left]]

    def _hold(self, node: Node, path: str, changed: Sequence[str | None]) -> None:
        """Make a parameter of a tensor that the reference holds, unless it is a scalar constant."""
        name = path.removeprefix("owner.").replace("lifted_tensor", "constant")
        if path in changed and self.program.state_dict.get(path) is not None and "running_" not in name:
            raise refusal(self.name, f"each call changes {name}, and the result depends on it", "")
        if self.held[node].ndim or path.startswith("owner."):
            name = weight_name(name)
            while name in self.examples or name in self.weights:
                name += "_"
            self.inputs[node], self.weights[name] = name, self.held[node].detach().cpu()
            self.held_as[name] = self.held[node]

    def _run(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        shapes = {arguments[name].term: node.meta["val"].shape for node, name in self.inputs.items()}
        axes = {simplify(Expr(x).shape[k].term): size for x in shapes for k, size in enumerate(shapes[x])}
        self.sizes = Sizes(axes)
        self.least = self.sizes.least()
        self.axes = {axis: self.sizes.of(size) for axis, size in axes.items()}
        agreed = {x: [*map(self.sizes.of, shape)] for x, shape in shapes.items()}
        with recording(Recorder(trace, trace.requirements)):
            for x, shape in agreed.items():
                _require_shape(Expr(x), shape)
        inherited: list[Requirement] = []
        with recording(Recorder(trace, inherited)):
            results = self._translated(arguments)
            plain = {x: simplify(tensor(shape, Expr(x).__getitem__).term) for x, shape in agreed.items()}
        for needed in inherited:
            self._inherit(trace, needed, replace(simplify(needed.condition, True), plain))
        for guard, is_needed in self.sizes.guards():
            for claim in conjuncts(simplify(guard.term)):
                own = Requirement(claim, ASSUMED) if is_needed else None
                self.guards[claim] = self.guards.get(claim) or own
        with recording(Recorder(trace, trace.requirements)):
            for name in [name for name, x in self.examples.items() if sort_of(x.dtype) is INT]:
                self._require_like(trace, arguments[name], self.examples[name], results)
        return tuple(results) if self.is_tuple else results[0]

    def _inherit(self, trace: Trace, needed: Requirement, simplified: Term) -> None:
        """What a rule requires of sizes is one of the guards. What it requires of elements is stated at once."""
        is_computed = any(read.args[0].kind is Kind.TENSOR for read in reads(simplified))
        for claim in [needed.condition] if is_computed else _for_the_caller(simplified):
            if not is_computed and not reads(claim):
                self.guards[claim] = Requirement(claim, needed.label)
            elif all(claim is not known.condition for known in trace.requirements):
                trace.requirements.append(Requirement(claim, needed.label))

    def _require_like(self, trace: Trace, x: Expr, example: Any, results: Sequence[Expr]) -> None:
        """Integers that index nothing are taken to be lengths, flags or modest counts, as far as the example is."""
        if any(read.args[0] is x.term for needed in trace.requirements for read in reads(needed.condition)):
            return
        low, high = (0, 2) if example.is_meta else (int(example.min()), int(example.max()))
        is_counted = any(
            part.kind is Kind.CAST and part.sort is REAL and x.term in [read.args[0] for read in reads(part)]
            for part in subterms(simplify(result.term) for result in results)
        )
        most = 1 if -1 <= low < high == 1 else max(2048, -low, high) if is_counted else None
        if low >= 0:
            require(x >= 0, f"{x} is not negative, as in the example")
        if most or example.itemsize < 8:
            least, greatest = integer_range(name_of_dtype(example.dtype))
            least, greatest = (max(least, -most), min(greatest, most)) if most else (least, greatest)
            require((least <= x) & (x <= greatest), f"{x} is as small as in the example")

    def _translated(self, arguments: Mapping[str, Any]) -> list[Expr]:
        tensors = {**self.examples, **self.weights}.items()
        signed = [name for name, x in tensors if sort_of(x.dtype) is INT and not x.is_meta and (x < 0).any()]
        self._signed = frozenset(arguments[name].term for name in signed)
        values: dict[Node, Any] = {}
        for node in [node for node in self.program.graph.nodes if node in self.needed]:
            try:
                if node in self.inputs:
                    values[node] = Value.of(arguments[self.inputs[node]], self._result_of(node).shape)
                elif node in self.held:
                    values[node] = as_value(self.held[node].item())
                else:
                    values[node] = self._value(node, values) if _is_tensors(node) else self.sizes.of(node.meta["val"])
            except Unsupported as error:
                source = node.args[0] if node.target is operator.getitem else node
                assert isinstance(source, Node)
                reason = f"{name_of(source)} {error}".strip()
                raise refusal(self.name, f"the operation {reason} is not supported", line_of(source)) from None
        self.rounds |= any(map(is_half, self.casts))
        outputs = zip(self.outputs, self.casts, strict=True)
        return [typed(values[node], node.meta["val"].dtype, fixed) for node, fixed in outputs]

    def _result_of(self, node: Node) -> Result:
        made = node.meta["val"]
        tensors = [each for each in (made if isinstance(made, list | tuple) else [made]) if each is not None]
        if any(each.is_complex() for each in tensors):
            raise Unsupported("on complex numbers")
        shapes = [[*map(self.sizes.of, each.shape)] for each in tensors]
        return Result(shapes[0], tensors[0].dtype, shapes, self._signed, self.sizes.traced)

    def _value(self, node: Node, values: Mapping[Node, Any]) -> Any:
        args, kwargs = map_arg(node.args, values.__getitem__), map_arg(node.kwargs, values.__getitem__)
        if node.target is operator.getitem:
            if (value := args[0][args[1]]) is None:  # type: ignore[index]
                raise Unsupported("with its indices")
            value = value() if callable(value) else value  # a rule puts off a result that brings requirements
        elif (rule := rule_for(node.target)) is None:
            advice = "(it is random: for dropout, call .eval() on the module)"
            raise Unsupported(advice if is_random(node.target) else "")
        else:
            value = applied_rule(rule, node.target, self._result_of(node), args, kwargs)
        if not isinstance(value, Value):
            return value
        keeps_entries = node.target is not operator.getitem and _keeps_entries(node.target)
        below = args[0].below if keeps_entries else value.below  # type: ignore[union-attr]
        return dataclasses.replace(self._finished(node, value), below=below)

    def _finished(self, node: Node, value: Value) -> Value:
        """A cast to a wider float is no change. One to a narrower float rounds, as does all that is computed there."""
        dtype, shape = node.meta["val"].dtype, self._result_of(node).shape
        value = value.to(sort_of(dtype))
        if not same_shape(value.shape, shape):
            value = Value(shape, value.__getitem__, value.whole if value.rank == len(shape) else None)
        if dtype.is_floating_point and torch.finfo(dtype).eps > max(torch.finfo(self.dtype).eps, 2.0**-23):
            if name_of_dtype(dtype) in FLOAT_DTYPES:
                value, self.rounds = value.map(lambda element: cast(element, name_of_dtype(dtype))), True
            elif node not in self.outputs:
                raise Unsupported(f"to {name_of_dtype(dtype)}, other than as the last step,")
        is_new = value.sample.kind is not Kind.READ or "dtype" in node.kwargs
        if sort_of(dtype) is INT and dtype.itemsize < 4 and is_new:  # only these wrap in practice
            value = value.map(lambda element: cast(element, name_of_dtype(dtype)))
        is_shared = len(self.needed.intersection(node.users)) > 1
        return value.stored() if is_shared and value.sample.args and value.sample.kind is not Kind.READ else value


def _keeps_entries(function: Any) -> bool:
    return bool(function.is_view) or function.overloadpacket.__name__ in ("clone", "_unsafe_view", "_to_copy")


def _require_shape(x: Expr, shape: Sequence[Any]) -> None:
    own = x.dims(len(shape))
    for k, size in enumerate(shape):
        if not same_shape([own[k]], [size]):
            require(own[k] == size, "the sizes agree" if isinstance(size, Expr) else "the size is fixed")


def _for_the_caller(claim: Term) -> Iterator[Term]:
    """What is left of a requirement for a caller to meet, in the forms that the tester builds arguments for."""
    for part in conjuncts(claim):
        if part.kind is Kind.ALL:  # on sizes alone, it is enough that it holds at both ends
            k = variable("k", INT)
            for inner in _for_the_caller(call(part.args[1], k)):
                if k not in inner.free and not reads(inner):
                    yield inner
                elif reads(inner):
                    yield over(Kind.ALL, part.args[0], lambda at, k=k, inner=inner: replace(inner, {k: at}))  # type: ignore[misc]
                elif not any(each.kind in (Kind.WHERE, Kind.CAST, Kind.MOD) for each in subterms([inner])):
                    for end in (ZERO, op(Kind.ADD, part.args[0], const(-1))):
                        yield from conjuncts(replace(inner, {k: end}))
        elif choices := [side for side in part.args if side.kind is Kind.WHERE and part.kind in (Kind.LT, Kind.LE)]:
            condition, *branches = choices[0].args  # a comparison with a `where` is one for each branch
            for guard, branch in zip((condition, op(Kind.NOT, condition)), branches, strict=True):
                sides = with_axis(part.args, part.args.index(choices[0]), branch)
                for inner in _for_the_caller(op(part.kind, *sides)):
                    is_free = branch.kind is Kind.CONST and reads(condition)
                    yield from conjuncts(inner if is_free else simplify(implies(Expr(guard), Expr(inner)).term))
        else:
            yield part
