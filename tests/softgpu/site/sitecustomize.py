"""Points CuPy and Numba-CUDA at the emulator, as each is imported.

`run` puts this folder on PYTHONPATH, so Python imports this file at the start of every process. The
emulator runs only PTX, so the parts of those libraries that ship as machine code are replaced here.
"""

import ctypes
import importlib.abc
import importlib.machinery
import mmap
import os
import platform
import struct
import subprocess
import sys
import types
from functools import partial

os.environ["SOFTGPU_PYTHON"] = sys.executable  # driver.cpp runs ptx2cpp.py with it
driver = ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
driver.sg_function.restype = ctypes.c_void_p
for alias in ("libnccl.so.2", "libnvidia-ml.so.1"):
    ctypes.CDLL(alias)
# RMM cannot be redirected, and Dask would use it to receive CuPy arrays if it could import it.
sys.modules["rmm"] = None


def redirect_runtime(path):
    """CuPy links the CUDA runtime statically, so each entry point gets a jump to the emulator's."""
    listing = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout
    symbols = {
        row[2]: int(row[0], 16) for row in map(str.split, listing.splitlines()) if len(row) == 3
    }
    anchor = ctypes.cast(ctypes.CDLL(path).PyInit_runtime, ctypes.c_void_p).value
    base = anchor - symbols["PyInit_runtime"]
    # Machine code that jumps to the address in the eight bytes after it.
    if platform.machine() == "x86_64":
        jump = b"\xff\x25\0\0\0\0"  # jmp *0(%rip)
    else:
        jump = struct.pack("<2I", 0x58000050, 0xD61F0200)  # ldr x16, .+8; br x16
    writable_code = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    for name, offset in symbols.items():
        if name.startswith("cuda") and name[4:5].isupper() and name.isalnum():
            page = (base + offset) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), 2 * mmap.PAGESIZE, writable_code)
            code = jump + struct.pack("<Q", driver.sg_function(name.encode()))
            ctypes.memmove(base + offset, code, len(code))


def sort_on_host(thrust):
    """Thrust ships as machine code, so CuPy's sorts run in NumPy on the same memory."""
    import numpy as np

    def view(pointer, dtype, shape):
        import cupy

        cupy.cuda.get_current_stream().synchronize()
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype).reshape(shape)

    def sort(dtype, data, keys, shape):
        view(data, dtype, shape).sort(kind="stable")

    def argsort(dtype, index, data, keys, shape):
        view(index, np.intp, shape)[...] = view(data, dtype, shape).argsort(kind="stable")

    def lexsort(dtype, index, keys, k, n):
        view(index, np.intp, (n,))[...] = np.lexsort(view(keys, dtype, (k, n)))

    thrust.sort, thrust.argsort, thrust.lexsort = sort, argsort, lexsort


def partition_on_host(sorting):
    """CuPy's partition kernels need a warp's lanes in lockstep, so NumPy does each kernel's job."""
    import numpy as np

    def sort_within(arrays, groups):
        """Sort each group of positions. Given values and indices, it moves only the indices."""
        values, moved = arrays[0].get(), arrays[-1].get()
        for at in groups:
            moved[at] = moved[at][values[moved[at] if arrays[1:] else at].argsort(kind="stable")]
        arrays[-1].set(moved)

    def select(grid, block, args):
        *arrays, _, n, _, parts = args
        sort_within(arrays, (slice(i * n // parts, (i + 1) * n // parts) for i in range(parts)))

    def merge(grid, block, args):
        *arrays, k, n, parts, step = args
        heads = np.arange(2 * grid[0])[:, None] * step * n // parts + np.arange(k)
        sort_within(arrays, heads.reshape(-1, 2 * k))

    sorting._partition_kernel = sorting._argpartition_kernel = lambda dtype: (select, merge)


def replace_libraries(libs):
    """Just enough cuBLAS to transpose a matrix, and enough cuSPARSE to hold a sparse one."""

    def geam(element, handle, transpose_a, _, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
        import cupy

        if cupy.cuda.get_current_stream().is_capturing():
            raise NotImplementedError("CuPy does not call cuBLAS during stream capture")
        factors = element.from_address(alpha).value, element.from_address(beta).value
        if (transpose_a, lda, ldc, *factors) != (1, n, m, 1, 0):
            raise NotImplementedError("the emulator lacks geam, except as a transpose")
        source, target = (
            cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(p, 0, None, 0), 0) for p in (a, c)
        )
        cupy.ndarray((m, n), element, target, order="F")[...] = cupy.ndarray(
            (m, n), element, source
        )

    libs.cublas = cublas = types.ModuleType("the emulator's cuBLAS")
    cublas.create, cublas.destroy = lambda: 1, lambda handle: None
    cublas.sgeam, cublas.dgeam = partial(geam, ctypes.c_float), partial(geam, ctypes.c_double)
    libs.cusparse = cusparse = types.ModuleType("the emulator's cuSPARSE")
    cusparse.createMatDescr = lambda: 0


def refuse_generators(random):
    """CuPy's random generators ship as machine code, and would silently return unwritten memory."""

    def refuse(*args, **kwargs):
        raise NotImplementedError("the emulator lacks cupy.random: draw with NumPy and copy")

    random.default_rng = random.XORWOW = random.MRG32k3a = random.Philox4x3210 = refuse


def load_ptx_for_cubin(codegen):
    """Numba still links a real cubin, but hands the driver the PTX that it was made from."""
    link = codegen.CUDACodeLibrary.get_cubin

    def get_cubin(self, cc=None):
        cubin = link(self, cc)
        ptx = self.get_lto_ptx(cc) if self._lto else self.get_asm_str(cc)
        # A debug build has a module for each function. The driver takes one, so compile it anew.
        if ptx.count("\n.target") > 1:
            options = {k: v for k, v in self._nvvm_options.items() if k != "g"}
            ptx = codegen.nvvm.compile_ir(self.llvm_strs, arch="compute_90a", **options).decode()
        return type(cubin).from_cubin(ptx.encode())

    codegen.CUDACodeLibrary.get_cubin = get_cubin
    codegen.CUDACodeLibrary.get_sass = lambda self, cc=None: codegen.disassemble_cubin(
        link(self, cc)
    )


AFTER_IMPORT = {
    "cupy.cuda.thrust": sort_on_host,
    "cupy._core._routines_sorting": partition_on_host,
    "cupy.random": refuse_generators,
    "cupy_backends.cuda.libs": replace_libraries,
    "numba.cuda.codegen": load_ptx_for_cubin,
}


class PatchingFinder(importlib.abc.MetaPathFinder):
    """Patches CuPy's runtime before it is imported, and each module of AFTER_IMPORT after."""

    def find_spec(self, name, path, target=None):
        if name == "cupy_backends.cuda.api.runtime":
            redirect_runtime(importlib.machinery.PathFinder.find_spec(name, path).origin)
        if name not in AFTER_IMPORT:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)))
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), AFTER_IMPORT[name](module))
        return spec


sys.meta_path.insert(0, PatchingFinder())
