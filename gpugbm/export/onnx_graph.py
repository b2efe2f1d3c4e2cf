"""Builds an ONNX model an operator at a time, and keeps the names of its values apart."""

from collections.abc import Iterable
from typing import Any

import numpy as np

try:
    from onnx import AttributeProto, ModelProto, helper, numpy_helper
except ModuleNotFoundError as error:
    raise ImportError(
        'to_onnx needs the package onnx. Install it, or gpugbm with its extra "onnx".'
    ) from error

# The versions of ONNX 1.16, the first whose trees take and return float64.
_IR_VERSION = 10
_OPSETS = {"": 21, "ai.onnx.ml": 5}
_DOMAINS = {"LabelEncoder": "ai.onnx.ml", "TreeEnsemble": "ai.onnx.ml"}

TEXT = np.dtype(object)  # how ONNX's NumPy helpers spell a tensor of strings


class Graph:
    """A model under construction. A value is known by its name, and has a row for each of X's.

    The `reserved` names are left for inputs. Any other that is in use gets a "_" added.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        # Protobuf copies a message that is put into another, so the parts are made in place.
        self.model = ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        self._graph = self.model.graph
        self._graph.name = "gpugbm"
        self._names = set(reserved)

    def new_name(self, wanted: str) -> str:
        while wanted in self._names:
            wanted += "_"
        self._names.add(wanted)
        return wanted

    def add_input(self, name: str, dtype: Any, width: int) -> str:
        self._graph.input.append(_describe(name, dtype, width))
        return name

    def add_output(self, name: str, value: str, dtype: Any, *row_shape: int) -> None:
        name = self.new_name(name)
        self._graph.node.add(op_type="Identity", input=[value], output=[name])
        self._graph.output.append(_describe(name, dtype, *row_shape))

    def constant(self, values: Any, dtype: Any, name: str | None = None) -> str:
        """Under an input's name, it is that input's default."""
        name = name or self.new_name(f"constant_{len(self._graph.initializer)}")
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def apply(self, operator: str, *inputs: str, n_results: int = 1, **attributes: Any) -> str:
        """Add a node, and return its first result.

        An attribute is an integer, a list of them, an array (for a tensor) or a dtype.
        """
        stem = f"{operator}_{len(self._graph.node)}"
        results = [self.new_name(stem) for _ in range(n_results)]
        node = self._graph.node.add(
            op_type=operator, domain=_DOMAINS.get(operator, ""), input=inputs, output=results
        )
        for name, value in attributes.items():
            if isinstance(value, list):
                node.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
            elif isinstance(value, np.ndarray):
                tensor = numpy_helper.from_array(value)
                node.attribute.add(name=name, type=AttributeProto.TENSOR, t=tensor)
            else:
                number = value if isinstance(value, int) else helper.np_dtype_to_tensor_dtype(value)
                node.attribute.add(name=name, type=AttributeProto.INT, i=number)
        return results[0]


def is_utf8(text: str) -> bool:
    """Whether ONNX can hold it. Python's text may have lone surrogates, which UTF-8 cannot."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _describe(name: str, dtype: Any, *row_shape: int) -> Any:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, ["N", *row_shape])
