"""The options that dask-cuda and `cudf.pandas` set."""

_OPTIONS = {"spill": False, "spill_stats": 0, "mode.pandas_compatible": False}


def get_option(name):
    return _OPTIONS[name]


def set_option(name, value):
    get_option(name)
    _OPTIONS[name] = value
