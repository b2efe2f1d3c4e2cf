"""CPU instructions that Python lacks: raw pointers, calls by address, prefetching and atomics.

`memory` is always a pointer from `pointer` or `advance`, and `index` counts elements, not bytes.
"""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def pointer(typing: Any, array: Any) -> Any:
    """A pointer to a contiguous array's first element, which indexes it as if it were flat.

    That skips Numba's check for negative indices, and tells the compiler the stride.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def advance(typing: Any, memory: Any, index: Any) -> Any:
    """The pointer `memory + index`."""
    return memory(memory, types.int64), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic
def on_stack(typing: Any, value: Any) -> Any:
    """A pointer to a copy of a value, which lasts until the calling function returns."""
    return types.CPointer(value)(value), lambda _, builder, __, args: cgutils.alloca_once_value(
        builder, args[0]
    )


@intrinsic
def call_task(typing: Any, address: Any, memory: Any, task: Any, n_tasks: Any, width: Any) -> Any:
    """Call a kernel of `cpu/stages.py`, at the address that `jit.address_of` gave for it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(cgutils.voidptr_t, [argument.type for argument in args[1:]])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return types.void(types.int64, memory, types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, memory: Any, index: Any) -> Any:
    """Start loading `memory[index]` into the cache. An address out of bounds is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], args[1:]), cgutils.voidptr_t)
        to_read, to_keep, of_data = _INT32(0), _INT32(3), _INT32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, to_keep, of_data)

    return types.void(memory, types.int64), emit


@intrinsic
def add_at(typing: Any, memory: Any, index: Any, value: Any) -> Any:
    """Add to element `index` of an array of int64, or in one instruction to one of int64 pairs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        addend = args[2]
        if isinstance(value, types.UniTuple):
            addend = ir.Constant(ir.VectorType(_INT64, 2), ir.Undefined)
            for at, half in enumerate(cgutils.unpack_tuple(builder, args[2])):
                addend = builder.insert_element(addend, half, _INT32(at))
        address = builder.gep(builder.bitcast(args[0], addend.type.as_pointer()), args[1:2])
        builder.store(builder.add(builder.load(address, align=8), addend), address, align=8)

    return types.void(memory, types.int64, value), emit


@intrinsic
def nearest_integer(typing: Any, value: Any) -> Any:
    """A float32 rounded to int64, ties to even, as CUDA's `__float2ll_rn` does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.llrint.i64.f32", _INT64, args[0])

    return types.int64(types.float32), emit


@intrinsic
def fetch_add(typing: Any, memory: Any, index: Any, amount: Any) -> Any:
    """Add to an int64 atomically, and return its old value.

    A thread that sees the new value also sees all that this thread wrote before.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], args[1:2]), args[2], "acq_rel")

    return types.int64(memory, types.int64, types.int64), emit


@intrinsic
def atomic_load(typing: Any, memory: Any, index: Any) -> Any:
    """Read an int64 that other threads change with `fetch_add`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], args[1:]), "acquire", 8, typ=_INT64)

    return types.int64(memory, types.int64), emit


@intrinsic
def yield_core(typing: Any) -> Any:
    """Let the operating system run another thread on this core."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call(builder, _YIELD, _INT32)

    return types.void(), emit
