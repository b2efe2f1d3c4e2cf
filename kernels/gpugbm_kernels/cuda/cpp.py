"""The source of the kernels in CUDA C++, with what they share with Python defined at its top."""

from pathlib import Path

import cupy as cp

from gpugbm_kernels.layout import STATE

_C_TYPES = {"i8": "long long", "f8": "double", "f4": "float"}


def read_source(name: str, **constants: int) -> str:
    """A file of this folder, after these constants and `State`, which is `layout.STATE`."""
    header = "".join(f"constexpr int {key} = {value};\n" for key, value in constants.items())
    fields = "".join(f"{_C_TYPES[STATE[key].str[1:]]} {key}; " for key in STATE.names or ())
    header += f"struct State {{ {fields}}};\n"
    return header + Path(__file__).with_name(name).read_text("utf-8")


def load_module(source: str) -> cp.RawModule:
    return cp.RawModule(code=source, options=("--std=c++17",))
