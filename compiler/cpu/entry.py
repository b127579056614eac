"""The machine code that Python calls. A warm call runs no Python: it looks its arguments up and runs their record.

It reads objects where CPython's and NumPy 2's binary interfaces say that their fields are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from opsem.compiler.cpu.ir import F64, I1, I32, I64, PTR, Code, Value
from opsem.compiler.cpu.records import FIRST_SLOT, SCRATCH_SLOT, Fetched, Gives, Group, Made, Record

_HEAD = object.__basicsize__ // 8
_Array = IntEnum("_Array", "DATA RANK SHAPE STRIDES BASE DTYPE", start=_HEAD)
_DTYPE_CODES, _DTYPE_SIZE = _HEAD + 1, _HEAD + 3
_LENGTH, _ITEMS = _HEAD, _HEAD + 1
_TEXT = bytes.__basicsize__ - 1

_KEY_WORDS, _STACK_BYTES = 4096, 1 << 15
_FASTCALL = PTR, PTR, PTR, I64


def define(code: Code) -> None:
    _describe(code)
    _execute(code)
    with code.define("key", *_FASTCALL, PTR) as (_, arguments, count, names):
        code.give(_or_none(code, code.call("key_of", PTR, arguments, count, names)))
    with code.define("run", *_FASTCALL) as (_, arguments, count):
        code.give(code.call("execute", PTR, arguments.word(0, PTR), arguments.at(8), count - 1))
    _dispatch(code)


def _is(thing: Value, kind: str) -> Value:
    return thing.word(_HEAD - 1).equals(thing.code.symbol(kind).bits)


def _owned(thing: Value) -> Value:
    thing.code.call("Py_IncRef", "void", thing)
    return thing


def _drop(thing: Value) -> None:
    thing.code.call("Py_DecRef", "void", thing)


def _or_none(code: Code, thing: Value) -> Value:
    with code.when(thing.bits.equals(0)):
        code.call("PyErr_Clear", "void")
        code.give(_owned(code.symbol("_Py_NoneStruct")))
    return thing


@contextmanager
def _each_item(thing: Value) -> Iterator[Value]:
    """The items of a list or a tuple, or else the thing itself."""
    code = thing.code
    items, count = code.variable(alone := code.slot(PTR)), code.variable(1)
    alone.store(thing)
    with code.when(_is(thing, "PyList_Type")):
        items.set(thing.word(_ITEMS, PTR))
        count.set(thing.word(_LENGTH))
    with code.when(_is(thing, "PyTuple_Type")):
        items.set(thing.at(tuple.__basicsize__))
        count.set(thing.word(_LENGTH))
    with code.count(0, count.get()) as k:
        yield items.get().word(k, PTR)


@contextmanager
def _each_array(arguments: Value, count: Value) -> Iterator[Value]:
    code = count.code
    with code.count(0, count) as k, _each_item(arguments.word(k, PTR)) as item, code.when(_is(item, "opsem_ndarray")):
        yield item


def _describe(code: Code) -> None:
    """Bytes that are equal for two calls only if one plan serves both. Null for arguments of any other type."""
    with code.define("key_of", PTR, PTR, I64, PTR) as (arguments, count, names):
        words, used, nothing = code.slot(f"[{_KEY_WORDS} x i64]"), code.variable(0), code.number(0, PTR)

        def put(*values: Value) -> None:
            for value in values:
                words.set_word(used.get(), value)
                used.set(used.get() + 1)

        def refuse_if(truth: Value) -> None:
            with code.when(truth, likely=False):
                code.give(nothing)

        def describe(thing: Value) -> None:
            with _each_item(thing) as item, code.cases() as end:
                refuse_if(used.get() > _KEY_WORDS - 140)
                with code.when(_is(item, "opsem_ndarray"), end):
                    dtype, rank = item.word(_Array.DTYPE, PTR), item.word(_Array.RANK, I32).resized(I64)
                    put(dtype.word(_DTYPE_CODES), dtype.word(_DTYPE_SIZE) << 8 | rank)
                    with code.count(0, rank) as k:
                        put(item.word(_Array.SHAPE, PTR).word(k), item.word(_Array.STRIDES, PTR).word(k))
                put(item.word(_HEAD - 1))
                with code.when(_is(item, "PyLong_Type"), end):
                    put(code.call("PyLong_AsLongLongAndOverflow", I64, item, overflow := code.slot(I32)))
                    refuse_if(overflow.load(I32).differs(0))
                with code.when(_is(item, "PyFloat_Type"), end):
                    put(item.word(_HEAD, F64).bits)
                is_none = item.bits.equals(code.symbol("_Py_NoneStruct").bits)
                refuse_if(~(is_none | _is(item, "PyBool_Type") | _is(item, "PyUnicode_Type")))
                put(item.bits)  # whoever keeps the key keeps the string
            refuse_if(used.get() > _KEY_WORDS - 2)
            put(thing.word(_HEAD - 1))

        total = code.variable(count)
        with code.when(names.bits.differs(0)):
            total.set(count + names.word(_LENGTH))
        with code.count(0, total.get()) as k:
            with code.when(k >= count):
                put(names.at(tuple.__basicsize__).word(k - count))
            describe(arguments.word(k, PTR))
        code.give(code.call("PyBytes_FromStringAndSize", PTR, words, used.get() * 8))


def _execute(code: Code) -> None:
    """The results, or None if a check failed."""
    with code.define("execute", PTR, PTR, PTR, I64) as (text, arguments, count):
        record, nothing = text.at(_TEXT), code.number(0, PTR)
        size = record.word(Record.SLOTS) * 8 + 64 + record.word(Record.SCRATCH)
        heap, slots = code.variable(nothing), code.variable(code.slot(f"[{_STACK_BYTES} x i8]"))
        with code.when(size > _STACK_BYTES):
            heap.set(code.call("malloc", PTR, size))
            slots.set(heap.get())
            with code.when(heap.get().bits.equals(0)):
                code.give(code.call("PyErr_NoMemory", PTR))
        table, filled = slots.get(), code.variable(FIRST_SLOT)
        table.set_word(0, 0)
        table.set_word(SCRATCH_SLOT, table.bits + record.word(Record.SLOTS) * 8 + 63 & -64)

        def fill(array: Value) -> None:
            table.set_word(filled.get(), array.word(_Array.DATA))
            filled.set(filled.get() + 1)

        def finish(result: Value) -> None:
            code.call("free", "void", heap.get())
            code.give(result)

        with _each_array(arguments, count) as array:
            fill(array)
        arrays = record.word(Record.ARRAYS)
        cursor = code.variable(record.at((record.word(Record.FETCHES) * Fetched.WORDS + Record.WORDS) * 8))
        with code.when((made := code.call("PyTuple_New", PTR, arrays)).bits.equals(0)):
            finish(nothing)
        with code.count(0, arrays) as k:
            array = _made(code, cursor.get())
            with code.when(array.bits.equals(0)):
                _drop(made)
                finish(nothing)
            made.at(tuple.__basicsize__).set_word(k, array)
            fill(array)
            cursor.set(cursor.get().at((cursor.get().word(Made.RANK) + Made.WORDS) * 8))
        thread, failed = code.variable(nothing), code.variable(code.number(0, I1))
        with code.when(is_long := record.word(Record.IS_LONG).differs(0)):
            thread.set(code.call("PyEval_SaveThread", PTR))
        with code.count(0, record.word(Record.GROUPS)), code.when(~failed.get()):
            failed.set(code.call("run_group", I1, cursor.get(), table))
            cursor.set(cursor.get().at(cursor.get().word(Group.SIZE) * 8))
        with code.when(is_long):
            code.write("fence seq_cst")  # for the stores that went round the cache
            code.call("PyEval_RestoreThread", "void", thread.get())
        result, gives, first = code.variable(nothing), record.word(Record.GIVES), made.at(tuple.__basicsize__)
        with code.cases() as end:
            with code.when(failed.get(), end):
                result.set(_owned(code.symbol("_Py_NoneStruct")))
            with code.when(gives.equals(Gives.ONE), end):
                result.set(_owned(first.word(0, PTR)))
            with code.when(gives.equals(Gives.TUPLE), end):
                result.set(code.call("PyTuple_GetSlice", PTR, made, 0, record.word(Record.RESULTS)))
            is_list = gives.equals(Gives.LIST)
            length = code.select(is_list, record.word(Record.RESULTS), filled.get() - FIRST_SLOT)
            result.set(listed := code.call("PyList_New", PTR, length))
            with code.when(listed.bits.differs(0)):
                filled.set(0)

                def append(array: Value) -> None:
                    listed.word(_ITEMS, PTR).set_word(filled.get(), _owned(array))
                    filled.set(filled.get() + 1)

                with code.when(~is_list), _each_array(arguments, count) as array:
                    append(array)
                with code.count(0, length - filled.get()) as k:
                    append(first.word(k, PTR))
                with code.when(~is_list):
                    result.set(_further(code, record, table, listed))
                    _drop(listed)
        _drop(made)
        finish(result.get())


def _further(code: Code, record: Value, slots: Value, arrays: Value) -> Value:
    (argument := code.slot(PTR)).store(arrays)
    result, size = code.variable(code.number(0, PTR)), code.variable(0)

    @contextmanager
    def each_fetched() -> Iterator[Value]:
        size.set(0)
        with code.count(0, record.word(Record.FETCHES)) as k:
            yield (fetched := record.at((k * Fetched.WORDS + Record.WORDS) * 8))
            size.set(size.get() + fetched.word(Fetched.SIZE))

    with code.cases() as end:
        with code.when(record.word(Record.BRANCHES).differs(0)):
            with each_fetched():
                pass
            key = code.call("PyBytes_FromStringAndSize", PTR, code.number(0, PTR), size.get())
            with code.when(key.bits.equals(0), end):
                pass
            with each_fetched() as fetched:
                source = slots.word(fetched.word(Fetched.SLOT), PTR).at(fetched.word(Fetched.OFFSET))
                code.call("memcpy", PTR, key.at(size.get() + _TEXT), source, fetched.word(Fetched.SIZE))
            following = code.call("PyDict_GetItem", PTR, record.word(Record.BRANCHES, PTR), key)
            _drop(key)
            with code.when(following.bits.differs(0), end):
                result.set(code.call("execute", PTR, _owned(following), argument, 1))
                _drop(following)
        then = record.word(Record.THEN, PTR)
        result.set(code.call("PyObject_Vectorcall", PTR, then, argument, 1, code.number(0, PTR)))
    return result.get()


def _made(code: Code, entry: Value) -> Value:
    nothing, array = code.number(0, PTR), code.variable(code.number(0, PTR))
    with code.cases() as end:
        with code.when(entry.word(Made.ALLOCATOR).differs(0), end):
            array.set(code.call("PyObject_CallNoArgs", PTR, entry.word(Made.ALLOCATOR, PTR)))
        described = _owned(entry.word(Made.DTYPE, PTR)), entry.word(Made.RANK, I32), entry.at(8 * Made.WORDS)
        rest = nothing, nothing, code.number(0, I32), nothing
        array.set(code.call("opsem_new_array", PTR, code.symbol("opsem_ndarray"), *described, *rest))
    return array.get()


def _dispatch(code: Code) -> None:
    """Its `self` is a dict of plans, and the function for a call that has none or whose plan fails."""
    with code.define("dispatch", *_FASTCALL, PTR) as (own, arguments, count, names):
        plans, otherwise = (own.at(tuple.__basicsize__).word(k, PTR) for k in (0, 1))
        with code.when((key := code.call("key_of", PTR, arguments, count, names)).bits.differs(0)):
            plan = code.call("PyDict_GetItem", PTR, plans, key)
            _drop(key)
            with code.when(plan.bits.differs(0)):
                result = code.call("execute", PTR, _owned(plan), arguments, count)
                _drop(plan)
                with code.when(result.bits.differs(code.symbol("_Py_NoneStruct").bits)):
                    code.give(result)
                _drop(result)
        code.call("PyErr_Clear", "void")
        code.give(code.call("PyObject_Vectorcall", PTR, otherwise, arguments, count, names))
