"""SciPy's and CuPy's sparse matrices in one canonical form, whatever format they come in.

`tables/sparse.py` reads this form as a table.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.arrays import REAL, as_floats, expand_indptr, module_of
from gpugbm.data.columns.base import complex_data_error
from gpugbm_kernels.device import Array, is_on_gpu


class CompressedMatrix(NamedTuple):
    """A CSR or CSC matrix on either device, with sorted indices and no duplicate or zero entry.

    As in SciPy, the major axis is the one that `indptr` runs along: the rows of CSR, or the columns
    of CSC. `indices` are positions on the other, minor axis.
    """

    indptr: Array  # [major + 1]
    indices: Array  # [entry]
    values: Array  # [entry]
    n_minor: int

    def major_slice(self, span: slice) -> "CompressedMatrix":
        """A slice of the major axis, from `bounded`. Its indices and values are views."""
        indptr = self.indptr[span.start : span.stop + 1].astype(np.int64)
        entries = slice(int(indptr[0]), int(indptr[-1]))
        return CompressedMatrix(
            indptr - entries.start, self.indices[entries], self.values[entries], self.n_minor
        )

    def major_indices(self) -> Array:
        """Each entry's position on the major axis."""
        return expand_indptr(self.indptr, len(self.indices))

    def swap_axes(self, span: slice) -> "CompressedMatrix":
        """A copy of a slice of the minor axis, converted from CSR to CSC or back.

        For example:

                                            indptr    indices    values
            5 . 6    as CSR                 0 2 4     0 2 1 2    5 6 7 8
            . 7 8    columns 1:3 as CSC     0 1 3     1 0 1      7 6 8
        """
        n_major = len(self.indptr) - 1
        if not is_on_gpu(self.values):
            from scipy.sparse import csr_array

            matrix = csr_array((self.values, self.indices, self.indptr), (n_major, self.n_minor))
            if span.stop - span.start < self.n_minor:
                matrix = matrix[:, span]
            swapped = matrix.tocsc()
            return CompressedMatrix(swapped.indptr, swapped.indices, swapped.data, n_major)
        cupy = module_of(self.values)
        entries = cupy.flatnonzero((self.indices >= span.start) & (self.indices < span.stop))
        entries = entries[cupy.argsort(self.indices[entries])]  # CuPy's sort is stable
        indptr = cupy.searchsorted(self.indices[entries], cupy.arange(span.start, span.stop + 1))
        major = cupy.searchsorted(self.indptr, entries, side="right") - 1
        return CompressedMatrix(indptr, major.astype(np.int32), self.values[entries], n_major)


def is_sparse(X: Any) -> bool:
    """Whether X is a SciPy or CuPy sparse matrix. Neither library is imported to find out."""
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module and module.issparse(X) for module in modules)


def as_compressed(X: Any) -> tuple[CompressedMatrix, bool]:
    """A sparse matrix in canonical form on its own device, and whether that is CSR and not CSC.

    The user's arrays are shared if they are canonical already, and are never written to.
    """
    if X.dtype.kind not in REAL:
        raise complex_data_error()
    if not is_on_gpu(getattr(X, "data", None)):
        return _compress_on_host(X)
    if X.format in ("csr", "csc", "coo") and (compressed := _compress_on_gpu(X)):
        return compressed
    # Duplicates are added up by the host, whose order of addition is fixed.
    matrix, by_rows = _compress_on_host(X.get())
    indptr, indices, values = map(module_of(X.data).asarray, matrix[:3])
    return CompressedMatrix(indptr, indices, values, matrix.n_minor), by_rows


def _compress_on_host(X: Any) -> tuple[CompressedMatrix, bool]:
    from scipy import sparse

    by_rows = X.format != "csc"
    if X.format == "coo":
        # The constructor checks the indices. The flag makes `tocsr` leave duplicates for later.
        X = sparse.coo_array((X.data, (X.row, X.col)), X.shape)
        X.has_canonical_format = True
    X = X.tocsr() if by_rows else X
    # SciPy caches flags on a matrix, so the checks run on a new object and not on the user's.
    # A CSC matrix is taken as the CSR form of its transpose.
    matrix = sparse.csr_array((X.data, X.indices, X.indptr), X.shape if by_rows else X.shape[::-1])
    del X
    matrix.check_format(full_check=True)
    if not (matrix.has_canonical_format and matrix.data.all()):
        # Converting between CSR and CSC copies the entries and sorts them stably, so duplicates add
        # up in the order that `toarray` uses.
        matrix, by_rows = matrix.tocsc().T, not by_rows
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return CompressedMatrix(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1]), by_rows


def _compress_on_gpu(X: Any) -> tuple[CompressedMatrix, bool] | None:
    """Returns None if the matrix has duplicate entries."""
    cupy = module_of(X.data)
    by_rows = X.format != "csc"
    n_major, n_minor = X.shape if by_rows else X.shape[::-1]
    if X.format == "coo":
        major, indices, values = X.row.astype(np.int64), X.col, X.data
    else:
        stored = CompressedMatrix(X.indptr, X.indices, X.data, n_minor)
        stored = stored.major_slice(slice(0, n_major))  # the arrays may be longer than indptr says
        major, indices, values = stored.major_indices(), stored.indices, stored.values
    if ((indices < 0) | (indices >= n_minor) | (major < 0) | (major >= n_major)).any():
        raise ValueError("The sparse matrix has an index that lies outside its shape.")
    # Each entry's position in the flattened matrix, computed in place to save memory.
    cells = major
    cells *= n_minor
    cells += indices
    if not (cells[1:] > cells[:-1]).all():
        order = cupy.argsort(cells)
        cells, indices, values = cells[order], indices[order], values[order]
        if (cells[1:] == cells[:-1]).any():
            return None
    nonzero = as_floats(values) != 0
    if not nonzero.all():
        cells, indices, values = cells[nonzero], indices[nonzero], values[nonzero]
    indptr = cupy.searchsorted(cells, cupy.arange(n_major + 1) * n_minor)
    return CompressedMatrix(indptr, indices, values, n_minor), by_rows
