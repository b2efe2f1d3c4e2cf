import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

from gpugbm.data.schema import Schema
from gpugbm.data.tables.read import read_table
from gpugbm_kernels.device import to_host
from tests.data.loading import ALL, assert_reads_as, load

SHAPE = (30, 21)


def entries(form, duplicates, dtype=float, index_dtype=np.int32):
    """Constructor arguments in no order, with zeros and NaNs; and the dense twin."""
    rng = np.random.default_rng(0)
    cells = rng.choice(np.arange(SHAPE[1], 25 * SHAPE[1]), 900 if duplicates else 150, duplicates)
    rows, columns = (index.astype(index_dtype) for index in divmod(cells, SHAPE[1]))
    data = (rng.normal(size=len(cells)) * 9).astype(dtype)
    data[:9] = 0
    if data.dtype.kind == "f":
        data[9:12] = np.nan, np.inf, 1e-40
    dense = np.zeros(SHAPE, dtype)
    np.add.at(dense, (rows, columns), data)
    if form == "coo":
        return (data, (rows, columns)), dense
    major, indices, n_major = (
        (rows, columns, SHAPE[0]) if form == "csr" else (columns, rows, SHAPE[1])
    )
    order = np.argsort(major, kind="stable")
    indptr = np.searchsorted(major[order], np.arange(n_major + 1)).astype(index_dtype)
    return (data[order], indices[order], indptr), dense


def assert_sparse_reads_as(table, dense):
    dense = dense.astype(float)
    assert table.is_sparse and table.n_entries == np.count_nonzero(dense)
    assert_reads_as(table, dense)
    for span in (ALL, slice(0, 1), slice(2, 11), slice(4, 4), slice(19, 99)):
        for found, expected in ((table.csr(span), dense[span]), (table.csc(span), dense.T[span])):
            expected = sparse.csr_array(expected)
            assert [array.dtype for array in found] == [np.int64, np.int32, table.dtype]
            for ours, theirs in zip(
                found, (expected.indptr, expected.indices, expected.data), strict=True
            ):
                np.testing.assert_array_equal(to_host(ours), theirs)
    for rows in table.row_blocks(25):
        assert np.count_nonzero(dense[rows]) <= 25


@pytest.mark.parametrize("duplicates", [False, True])
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize(
    ("flavour", "dtype", "index_dtype"),
    [("matrix", "f4", "i4"), ("array", "f8", "i8"), ("array", "i2", "i4"), ("matrix", "?", "i8")],
)
def test_any_form_equals_its_dense_twin_and_is_left_alone(
    form, duplicates, flavour, dtype, index_dtype
):
    arguments, dense = entries(form, duplicates, dtype, index_dtype)
    matrix = getattr(sparse, f"{form}_{flavour}")(arguments, SHAPE)
    before = copy.deepcopy(vars(matrix))
    assert_sparse_reads_as(load(matrix).tables[0], dense)
    np.testing.assert_equal(vars(matrix), before)


@pytest.mark.parametrize("form", ["csr", "csc", "lil", "dok", "dia", "bsr"])
def test_canonical_and_empty_matrices(form):
    _, dense = entries("coo", False, "i8")
    for twin in (dense, dense * 0):
        assert_sparse_reads_as(load(sparse.coo_array(twin).asformat(form)).tables[0], twin)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "duplicates"), [("csr", False), ("csc", False), ("coo", False), ("csr", True)]
)
def test_cupy_matrices_stay_on_the_gpu(form, duplicates):
    import cupy
    import cupyx.scipy.sparse

    (data, *structure), dense = entries(form, duplicates, "f4")
    structure = (
        [tuple(map(cupy.asarray, structure[0]))] if form == "coo" else map(cupy.asarray, structure)
    )
    matrix = getattr(cupyx.scipy.sparse, f"{form}_matrix")((cupy.asarray(data), *structure), SHAPE)
    table = load(matrix).tables[0]
    assert table.on_gpu
    assert_sparse_reads_as(table, dense)
    np.testing.assert_array_equal(matrix.data.get(), data)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_rows_of_zero_weight_and_moving_to_a_device(form, device):
    _, dense = entries("coo", False)
    present = np.arange(SHAPE[0]) % 3 > 0
    table = load(sparse.coo_array(dense).asformat(form), sample_weight=present).tables[0]
    assert_sparse_reads_as(table, dense[present])
    moved = table.on(device)
    assert moved.on_gpu == (device.kind == "cuda")
    assert_sparse_reads_as(moved, dense[present])


def test_an_absent_entry_of_a_categorical_column_is_the_category_zero():
    shard = load(sparse.csr_array([[-4, 1], [0, 0], [9, 2]]), categorical_features=[0])
    assert shard.schema.categories == {0: (-4, 0, 9)}
    assert_reads_as(shard.tables[0], [[0, 1], [1, 0], [2, 2]])


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_long_ids_stay_apart_as_categories(form, dtype):
    ids = np.array([[2**62 + 1, 3], [0, 0], [2**62, 5]], dtype)
    shard = load(sparse.coo_array(ids).asformat(form), categorical_features=[0])
    assert shard.schema.categories == {0: (0, 2**62, 2**62 + 1)}
    assert_reads_as(shard.tables[0], [[2, 3], [0, 0], [1, 5]])


def test_a_schema_from_the_first_release_finds_the_ids_that_it_rounded():
    schema = Schema(1, None, {0: (0, 2**62, 2**62 + 4096)})
    table = read_table(sparse.csr_array([[2**62 + 4097], [0], [2**62 + 1]]), schema)
    assert_reads_as(table, [[2], [0], [1]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float32])
def test_categories_of_a_sparse_matrix_are_those_of_its_dense_twin(dtype):
    dense = np.array([[1, 3], [0, 0], [7, 5]], dtype)
    shard, twin = (load(X, categorical_features=[0]) for X in (sparse.csr_array(dense), dense))
    assert repr(shard.schema.categories) == repr(twin.schema.categories)
    assert_reads_as(shard.tables[0], twin.tables[0].dense(ALL, ALL))


def test_threads_read_columns_at_once():
    matrix = sparse.random_array((200, 64), density=0.2, format="csr", rng=0)
    table = read_table(matrix, Schema(64))
    order = np.random.default_rng(0).permutation(64)
    with ThreadPoolExecutor(4) as pool:
        columns = list(pool.map(lambda at: table.dense(ALL, slice(at, at + 1)), order))
    np.testing.assert_array_equal(np.hstack(columns), matrix.toarray()[:, order])


def test_reading_both_ways_takes_less_memory_than_a_copy():
    matrix = sparse.random_array((20_000, 10_000), density=0.005, format="csr", rng=0)
    tracemalloc.start()
    table = load(matrix).tables[0]
    by_columns = sum(len(table.csc(slice(at, at + 50))[2]) for at in range(0, 10_000, 50))
    by_rows = sum(len(table.csr(rows)[2]) for rows in table.row_blocks(10_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert by_columns == by_rows == matrix.nnz
    assert peak < matrix.data.nbytes + matrix.indices.nbytes


def test_bad_matrices():
    schema = Schema(2)
    with pytest.raises(ValueError, match="Complex data not supported"):
        read_table(sparse.csr_array([[1j, 0]]), schema)
    with pytest.raises(ValueError, match="Reshape your data"):
        read_table(sparse.coo_array(np.ones(2)), schema)
    with pytest.raises(ValueError, match="indices must be < 2"):
        read_table(sparse.csr_array(([1.0], [5], [0, 1]), (1, 2)), schema)
