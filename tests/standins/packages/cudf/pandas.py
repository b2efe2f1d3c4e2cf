"""A stand-in for `cudf.pandas`: after `install`, pandas' containers are proxies.

A proxy holds cuDF's object or pandas'. It tries each operation in cuDF, and if that fails moves its
data to the host and asks pandas. The arrays that come out are proxies too.
"""

import operator
import sys
from types import ModuleType

import cupy as cp
import numpy as np
import pandas as pd

import cudf

LOADED = False
_REAL = {name: getattr(pd, name) for name in ("DataFrame", "Series", "Index")}


class _ProxyType(type):
    def __instancecheck__(cls, instance):
        """pandas' own objects pass for proxies. cuDF's do not."""
        return type(instance) is cls or isinstance(instance, cls._slow_type)


def _forward(operation):
    return lambda *arguments: _call(operation, *arguments)


class _Proxy(metaclass=_ProxyType):
    _slow_type = ()

    __len__, __getitem__, __setitem__ = map(_forward, (len, operator.getitem, operator.setitem))
    __eq__, __ne__, __gt__ = map(_forward, (operator.eq, operator.ne, operator.gt))
    __add__, __sub__, __mul__ = map(_forward, (operator.add, operator.sub, operator.mul))

    @property
    def _fsproxy_fast(self):
        self._fsproxy_wrapped = self.as_gpu_object()
        return self._fsproxy_wrapped

    @property
    def _fsproxy_slow(self):
        self._fsproxy_wrapped = self.as_cpu_object()
        return self._fsproxy_wrapped

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._fsproxy_slow, dtype)

    def __iter__(self):
        return iter(self._fsproxy_slow)

    def __reduce__(self):
        return as_proxy_object, (self._fsproxy_wrapped,)


class _Container(_Proxy):
    def __init__(self, *arguments, **options):
        built = _call(self._slow_type, *arguments, **options)
        self._fsproxy_wrapped = built._fsproxy_wrapped
        _call(len, self)  # which moves it to the GPU, if cuDF can hold it

    def as_gpu_object(self):
        held = self._fsproxy_wrapped
        return cudf.from_pandas(held) if isinstance(held, self._slow_type) else held

    def as_cpu_object(self):
        held = self._fsproxy_wrapped
        return held if isinstance(held, self._slow_type) else held.to_pandas()

    @property
    def iloc(self):
        return _Positions(self)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(self._slow_type, name):
            raise AttributeError(name)
        if callable(getattr(self._slow_type, name)):
            return lambda *arguments, **options: _call(_invoke, self, name, *arguments, **options)
        return _call(getattr, self, name)


def _invoke(target, name, /, *arguments, **options):
    return getattr(target, name)(*arguments, **options)


class _Positions:
    def __init__(self, proxy):
        self._proxy = proxy

    def __getitem__(self, key):
        return _call(lambda frame, key: frame.iloc[key], self._proxy, key)


_device_interface = property(lambda self: self._fsproxy_fast.__cuda_array_interface__)


class DataFrame(_Container):
    _slow_type = _REAL["DataFrame"]


class Series(_Container):
    _slow_type = _REAL["Series"]
    __cuda_array_interface__ = _device_interface


class Index(_Container):
    _slow_type = _REAL["Index"]


class ndarray(_Proxy, np.ndarray):
    """A NumPy array that claims to be on the GPU, though it lacks CuPy's methods, such as `get`.

    Its own buffer is a copy from when it was made, which later changes may not reach.
    """

    _slow_type = np.ndarray
    __cuda_array_interface__ = _device_interface

    def __array_finalize__(self, parent):
        self._fsproxy_wrapped = np.ndarray.view(self, np.ndarray)

    def as_gpu_object(self):
        return cp.asarray(self._fsproxy_wrapped)

    def as_cpu_object(self):
        return cp.asnumpy(self._fsproxy_wrapped)


def is_proxy_object(value):
    return isinstance(type(value), _ProxyType)


def as_proxy_object(value):
    if not LOADED or is_proxy_object(value):
        return value
    if isinstance(value, np.ndarray | cp.ndarray):
        proxy = cp.asnumpy(value).view(ndarray)
        proxy._fsproxy_wrapped = value
        return proxy
    for proxy_type in DataFrame, Series, Index:
        if isinstance(value, proxy_type._slow_type | getattr(cudf, proxy_type.__name__)):
            proxy = object.__new__(proxy_type)
            proxy._fsproxy_wrapped = value
            return proxy
    return value


def _call(function, /, *arguments, **options):
    def attempt(state):
        def held(value):
            return getattr(value, state) if is_proxy_object(value) else value

        return function(*map(held, arguments), **{k: held(v) for k, v in options.items()})

    try:
        result = attempt("_fsproxy_fast")
    except Exception:
        result = attempt("_fsproxy_slow")
    return as_proxy_object(result)


class _Accelerated(ModuleType):
    """`pandas` as all code sees it but its own and cuDF's."""

    def __getattribute__(self, name):
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if name in _REAL and caller not in ("pandas", "cudf"):
            return globals()[name]
        return super().__getattribute__(name)


def install():
    """It cannot be undone, so call it in a process of its own."""
    global LOADED
    LOADED, pd.__class__ = True, _Accelerated
    cudf.set_option("mode.pandas_compatible", True)
