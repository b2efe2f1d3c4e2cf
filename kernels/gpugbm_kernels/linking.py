"""Compiles the functions that kernels call only as far as LLVM's IR, which kernels then link.

Numba would optimise each one and generate its machine code, and do both again within each of its
callers. Python never calls these functions, so only the last time counts, and the others would
add a quarter to the time of compiling.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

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


class LinkOnlyCompiler(Compiler):
    """For Numba's option `pipeline_class`, which a GPU's compiler ignores."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
