"""The few operations that Numba lacks, each as some LLVM instructions."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.types import float32, int32, int64, none, uint16

from opsem.spec.simplify import MOST_AXES

WORDS, OBJECT = types.CPointer(int64), types.Object(object)
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _intrinsic(typed: Callable[..., Any], write: Callable[..., Any]) -> Any:
    """`typed` gives the signature for the arguments' types. `write` takes a builder and the arguments."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.context, builder.signature = context, signature
        return write(builder, *arguments)

    def typing(_: Any, *kinds: Any) -> Any:
        return typed(*kinds), lower

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(typing)["__signature__"] = inspect.Signature([context, *inspect.signature(typed).parameters.values()])
    return extending.intrinsic(prefer_literal=True)(typing)


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    form = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, form, name), arguments, **options)


def _literal(builder: Any) -> Any:
    """The first argument, which must be a constant."""
    return builder.signature.args[0].literal_value


def _note_hint(builder: Any, _: Any) -> None:
    vars(builder.function).setdefault("hints", []).append((builder.block, _literal(builder)))


def _finish(builder: Any) -> None:
    module, function = builder.module, builder.function
    for argument in function.args:
        argument.add_attribute("noalias")
    for block in function.blocks:
        for instruction in block.instructions:
            instruction.inbounds = True  # only a GEP has it, and LLVM needs it to load every other element at once
    features = f"{builder.context.codegen().magic_tuple()[2]},+prefer-no-gather,+prefer-no-scatter".lstrip(",")
    set.add(function.attributes, f'"target-features"="{features}"')
    for block, text in vars(function).get("hints", ()):
        nodes = []
        for name, *numbers in (each.split("=") for each in text.split()):
            kind = ir.IntType(1 if name.endswith("enable") else 32)
            nodes.append(module.add_metadata([f"llvm.loop.{name}", *[kind(int(n)) for n in numbers]]))
        loop = ir.MDValue(module, (), str(len(module.metadata)))
        loop.operands = (loop, *nodes)
        block.terminator.set_metadata("llvm.loop", loop)


def _select(builder: Any, test: Any, a: Any, b: Any) -> Any:
    """Data decides, so it must not become a branch."""
    chosen = builder.select(test, a, b)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


def _unboxed(builder: Any, arrays: Any, position: Any) -> Any:
    python = builder.context.get_python_api(builder)
    array = builder.context.make_array(types.Array(types.uint8, MOST_AXES, "A"))(builder.context, builder)
    item = _call(builder, "PyTuple_GetItem", python.pyobj, arrays, position)
    python.numba_array_adaptor(item, builder.bitcast(array._getpointer(), python.voidptr))
    fields = array.data, array._get_ptr_by_name("shape")
    return cgutils.pack_array(builder, [array.itemsize, *[builder.ptrtoint(each, _I64) for each in fields]])


def _write(builder: Any, address: Any, word: Any) -> None:
    builder.store(word, builder.inttoptr(address, _I64.as_pointer()))


def _vector(builder: Any, array: Any, offset: Any) -> Any:
    kind = ir.VectorType(array.type.pointee, _literal(builder))
    return builder.bitcast(builder.gep(array, [offset]), kind.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    zeros = ir.VectorType(value.type, _literal(builder))(None)
    return builder.shuffle_vector(
        builder.insert_element(zeros, value, _I32(0)), zeros, ir.VectorType(_I32, zeros.type.count)(None)
    )


def _mask(builder: Any, count: Any) -> Any:
    limit = _spread(builder, count)
    return builder.icmp_signed("<", limit.type([*range(limit.type.count)]), limit)


def _registers(builder: Any, _: Any, array: Any, columns: Any) -> Any:
    zeros = ir.ArrayType(ir.VectorType(array.type.pointee, _literal(builder)), columns.type.count)(None)
    return builder.bitcast(cgutils.alloca_once_value(builder, zeros), array.type)


def _pairs(builder: Any, totals: Any, array: Any, offset: Any, columns: Any) -> Iterator[tuple[Any, Any]]:
    """For each column, where its vector of totals is, and where its vector in the array."""
    for k, column in enumerate(cgutils.unpack_tuple(builder, columns)):
        yield (
            _vector(builder, totals, _I64(k * _literal(builder))),
            _vector(builder, array, builder.add(offset, column)),
        )


def _add_scaled(builder: Any, _: Any, totals: Any, scale: Any, array: Any, at: Any, columns: Any, count: Any) -> None:
    scales = _spread(builder, scale)
    kind, name = scales.type, f"v{scales.type.count}{scale.type.intrinsic_name}"
    for held, place in _pairs(builder, totals, array, at, columns):
        row = _call(builder, f"llvm.masked.load.{name}.p0", kind, place, _mask(builder, count), kind(None))
        builder.store(_call(builder, f"llvm.fmuladd.{name}", kind, scales, row, builder.load(held)), held)


def _store_vectors(builder: Any, _: Any, totals: Any, array: Any, at: Any, columns: Any, count: Any) -> None:
    name = f"llvm.masked.store.v{_literal(builder)}{array.type.pointee.intrinsic_name}.p0"
    for held, place in _pairs(builder, totals, array, at, columns):
        _call(builder, name, ir.VoidType(), builder.load(held), place, _mask(builder, count))


def _transpose(builder: Any, _: Any, target: Any, to: Any, to_step: Any, source: Any, at: Any, step: Any) -> None:
    n = _literal(builder)
    rows = [
        builder.load(_vector(builder, source, builder.add(at, builder.mul(step, _I64(k)))), align=1) for k in range(n)
    ]
    halves = [ir.VectorType(_I32, n)([half + k // 2 + k % 2 * n for k in range(n)]) for half in (0, n // 2)]
    for _ in range(n.bit_length() - 1):
        rows = [builder.shuffle_vector(rows[k], rows[k + n // 2], half) for k in range(n // 2) for half in halves]
    for k, row in enumerate(rows):
        builder.store(row, _vector(builder, target, builder.add(to, builder.mul(to_step, _I64(k)))), align=1)


# Arithmetic. `moved` is start + count · step, which may wrap. In a maximum, a NaN wins;
# with the total first, LLVM would store it under a mask, which is slow on AMD's processors.
moved = _intrinsic(lambda start, count, step: int64(int64, int64, int64), lambda b, x, n, d: b.add(x, b.mul(n, d)))
select = _intrinsic(lambda test, x, y: (kind := types.unliteral(x))(types.boolean, kind, kind), _select)
fma = _intrinsic(
    lambda x, y, z: x(x, x, x), lambda b, x, *rest: _call(b, f"llvm.fma.{x.type.intrinsic_name}", x.type, x, *rest)
)
reordered_SUM = _intrinsic(lambda x, y: x(x, x), lambda b, x, y: b.fadd(x, y, flags=["reassoc", "nsz"]))
reordered_PRODUCT = _intrinsic(lambda x, y: x(x, x), lambda b, x, y: b.fmul(x, y, flags=["reassoc"]))
reordered_MAX = _intrinsic(
    lambda x, y: x(x, x),
    lambda b, x, y: _call(b, f"llvm.maximum.{x.type.intrinsic_name}", x.type, y, x, fastmath=["nsz"]),
)
from_float16 = _intrinsic(lambda x: float32(uint16), lambda b, x: b.fpext(b.bitcast(x, ir.HalfType()), ir.FloatType()))
to_float16 = _intrinsic(lambda x: uint16(float32), lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), ir.IntType(16)))

hint = _intrinsic(lambda text: none(text), _note_hint)
"""As the last statement of a loop: its `llvm.loop` properties, such as "interleave.count=2"."""
finish = _intrinsic(lambda: none(), _finish)
"""As the last statement of a kernel: attaches the hints, and says that no two pointers it was given overlap.

It also rules out gather instructions, which on many processors are slower than single loads.
"""

pointer = _intrinsic(
    lambda address, element: types.CPointer(element.instance_type)(int64, element),
    lambda b, address, _: b.inttoptr(address, b.context.get_value_type(b.signature.return_type)),
)
stack = _intrinsic(lambda count: int64(int64), lambda b, count: b.ptrtoint(b.alloca(_I64, count), _I64))
"""The address of so many words, until the function returns."""
write = _intrinsic(lambda address, word: none(int64, int64), _write)
"""A parallel function would take a store through a `pointer` for dead code."""
release_gil = _intrinsic(lambda: types.voidptr(), lambda b: b.context.get_python_api(b).save_thread())
restore_gil = _intrinsic(lambda state: none(state), lambda b, state: b.context.get_python_api(b).restore_thread(state))
call = _intrinsic(
    lambda address, words: int64(int64, types.UniTuple(int64, len(words))),
    lambda b, address, words: b.call(
        b.inttoptr(address, ir.FunctionType(_I64, words.type.elements).as_pointer()), cgutils.unpack_tuple(b, words)
    ),
)
"""The C function at an address."""
keep_small = _intrinsic(lambda: none(), lambda b: b.function.attributes.add("optsize"))
"""For a function whose loops are too short to be worth vectorising or unrolling."""
address_of = _intrinsic(
    lambda text: int64(OBJECT), lambda b, text: b.ptrtoint(b.context.get_python_api(b).bytes_as_string(text), _I64)
)
"""Of the contents of a Python `bytes`."""
unboxed = _intrinsic(lambda arrays, position: types.UniTuple(int64, 3)(OBJECT, int64), _unboxed)
"""One of a Python tuple's arrays, of any dtype: its element's size, its address, and that of its shape and strides."""

# Whole vectors, for the tiles of a product and the squares of a transposition, which LLVM does not find by itself.
registers = _intrinsic(lambda lanes, array, columns: array(lanes, array, columns), _registers)
"""A vector of zeros for each column, with the elements of an array."""
add_scaled = _intrinsic(
    lambda lanes, totals, scale, array, at, columns, count: none(lanes, totals, scale, array, int64, columns, int32),
    _add_scaled,
)
"""For each column, its totals[:count] += scale · array[at + column:][:count]."""
store_vectors = _intrinsic(
    lambda lanes, totals, array, at, columns, count: none(lanes, totals, array, int64, columns, int32), _store_vectors
)
"""For each column, array[at + column:][:count] = its totals[:count]."""
transpose = _intrinsic(
    lambda side, target, to, to_step, source, at, step: none(side, target, int64, int64, source, int64, int64),
    _transpose,
)
"""Copies a square, whose side is a power of 2, by weaving its rows together."""
