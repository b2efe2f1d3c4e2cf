"""What all kernel code builds on: the `inlined` decorator, and instructions that Python lacks.

Everything here works on both devices. `cpu/intrinsics.py` has more, for the CPU alone.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.extending import intrinsic, register_jitable

from gpugbm_kernels.linking import LinkOnlyCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens any integer. In compiled code, `int(x)` keeps the width and signedness of an integer x.
int64: Callable[[Any], int] = types.int64


def inlined(function: Function) -> Function:
    """Let kernels of either device call a function, which is then compiled into its caller.

    Division follows NumPy's rules, so it gives an infinity or NaN and never raises.
    """
    return register_jitable(
        error_model="numpy",
        forceinline=True,
        no_cfunc_wrapper=True,
        no_rewrites=True,
        pipeline_class=LinkOnlyCompiler,
    )(function)


# Numba 0.64 remembers one emitter for each intrinsic: that of the device which compiled it last. If
# each compilation made its own closure, the other device would then fail to find the emitter. So
# the emitters are module-level functions, which are the same for both.
def _emit_fma(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fma(*args)


def _emit_select(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    chosen = builder.select(*args)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


def _emit_bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return types.float64(types.float64, types.float64, types.float64), _emit_fma


@intrinsic
def select(typing: Any, condition: Any, then: Any, otherwise: Any) -> Any:
    """One of two integers, without a branch: for conditions that a CPU could not predict."""
    return types.int64(types.boolean, types.int64, types.int64), _emit_select


@intrinsic
def float64_bits(typing: Any, value: Any) -> Any:
    """The bits of a float64, as an int64."""
    return types.int64(types.float64), _emit_bitcast


@intrinsic
def float32_bits(typing: Any, value: Any) -> Any:
    """The bits of a float32, as an int32."""
    return types.int32(types.float32), _emit_bitcast


@intrinsic
def float64_from_bits(typing: Any, bits: Any) -> Any:
    """The float64 with these bits."""
    return types.float64(types.int64), _emit_bitcast
