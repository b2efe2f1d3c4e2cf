"""Spares Numba's compiler for CPUs work that kernels do not need.

Numba would optimise each function that a kernel calls and generate its machine code, and do both
again within each of its callers. Python never calls these functions, so they stop at LLVM's IR,
and only the kernel that links them goes further.

The compilers are for Numba's option `pipeline_class`, which a GPU's compiler ignores.
"""

from typing import Any

from numba import typeof, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import models, register_model


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Skip these passes, as those over the whole module repeat them."""
        module.data_layout = self._codegen._data_layout


class _LinkOnlyLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        """Set a copy aside for the callers, and leave LLVM no function to generate code for."""
        self._for_callers = self._final_module.clone()
        for module, linkage in (
            (self._for_callers, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration and function.linkage.name != "internal":
                    function.linkage = linkage

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        return self._for_callers


class KernelCompiler(Compiler):
    _library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        library = self._library_class(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(function)


class LinkOnlyCompiler(KernelCompiler):
    _library_class = _LinkOnlyLibrary


class _WholeTuple(types.NamedTuple):
    """A named tuple that functions are passed as one value."""


@register_model(_WholeTuple)
class _WholeTupleModel(models.TupleModel):
    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


def typeof_whole(value: Any) -> types.Type:
    """The type of nested named tuples of arrays, for kernels that hand them on to many functions.

    Numba would take such a tuple apart at each call, into a dozen arguments for each of its arrays.
    """
    if not isinstance(value, tuple):
        return typeof(value)
    return _WholeTuple([typeof_whole(item) for item in value], type(value))
