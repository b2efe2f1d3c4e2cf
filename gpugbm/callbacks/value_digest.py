"""Hashes parameters, users' functions among them, to the same digest in every process.

A checkpoint's name is made of these digests, so a change to one orphans users' checkpoints.

Hashing a pickle would not do: it names a module's function without its code, and its bytes vary
with object identity and hash seeds.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from logging import Logger
from os import PathLike
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpugbm.booster import Booster

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, PathLike)
# Deeper than this lie a library's internals, not a user's settings. Going into an object's
# attributes counts as several steps, or a client or a connection would lead through the whole heap.
_MAX_DEPTH, _STEPS_INTO_OBJECT = 16, 4


def digest_of(value: Any, *, with_state: bool = True) -> str:
    """A hex digest of a value. That of a function covers its code and what the code refers to.

    Loggers and Dask collections count only by their type. Unless `with_state` is true, so does
    everything that may change: lists, dicts, arrays and instances.
    """
    return hashlib.sha256(repr(_describe(value, with_state, ())).encode()).hexdigest()


def _describe(value: Any, with_state: bool, enclosing: tuple[int, ...]) -> Any:
    """Turn a value into nested lists of plain values, whose `repr` is the same in every process.

    `enclosing` has the ids of the values on the way down to this one. It breaks cycles, and its
    length is the depth.
    """
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, _CONSTANTS):
        return repr(value)
    if isinstance(value, ModuleType | np.ufunc) or inspect.isbuiltin(value):
        return value.__name__
    if isinstance(value, Booster) and with_state:
        return [value.fingerprint, value.feature_names]  # Its trees lie too deep to be reached.
    if id(value) in enclosing or len(enclosing) > _MAX_DEPTH:
        return type(value).__qualname__
    inner = partial(_describe, with_state=with_state, enclosing=(*enclosing, id(value)))
    match value:
        case tuple():
            return list(map(inner, value))
        case CodeType():
            return [value.co_code, value.co_names, inner(value.co_consts)]
        case FunctionType():
            return [inner(value.__code__), *map(inner, _captured_by(value))]
        case MethodType():
            return [inner(value.__func__), inner(value.__self__)]
        case partial():
            return inner((value.func, value.args, *value.keywords.items()))
        case type() if _changes_with_releases(value):
            return value.__qualname__
        case type():
            methods = (method for method in vars(value).values() if inspect.isfunction(method))
            return [value.__qualname__, *(inner(method.__code__) for method in methods)]
        case _ if is_dataclass(value) and type(value).__module__.startswith("gpugbm."):
            # Our own classes count without their code, which changes with each release.
            return [type(value).__name__, inner(vars(value))]
        case _ if inspect.isfunction(getattr(value, "__wrapped__", None)):  # as from `numba.njit`
            return inner(value.__wrapped__)
        case _ if not with_state or isinstance(value, Logger) or hasattr(value, "__dask_graph__"):
            return inner(type(value))
        case list():
            return list(map(inner, value))
        case Mapping():
            return sorted(map(repr, map(inner, list(value.items()))))
        case Set():
            return sorted(map(repr, map(inner, value)))
        case _ if hasattr(value, "__array__") and not hasattr(value, "__cuda_array_interface__"):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return inner(array.tolist())
            return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    within = enclosing + (id(value),) * _STEPS_INTO_OBJECT
    return [inner(type(value)), _describe(object.__getstate__(value), with_state, within)]


def _changes_with_releases(cls: type) -> bool:
    """Whether it is a class of ours with behaviour, such as `Booster`, whose code must not count.

    Our frozen dataclasses do count with their code, as they did in the names of stored checkpoints.
    """
    is_frozen = is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return cls.__module__.startswith("gpugbm.") and not is_frozen


def _captured_by(function: FunctionType) -> Iterator[Any]:
    """The values that a function can read: its defaults, its closure and the globals it names.

    A function that was imported from another module is left out, and so counts by its name alone.
    """
    yield function.__defaults__
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield cell.cell_contents
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        is_imported = inspect.isfunction(value) and value.__globals__ is not function.__globals__
        if value is not None and not is_imported:
            yield value


def _names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that this code uses, in nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
