from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from gpugbm.data.schema import Schema
from gpugbm.data.tables.read import read_table
from gpugbm_kernels.device import is_on_gpu, to_host
from tests.data.loading import ALL, CLASSIFY, assert_reads_as, load, read, values

X = np.arange(24).reshape(6, 4) % 7
NAN = np.nan


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", "f8")])
    records["value"] = array
    return records["value"]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "hold",
    [
        np.asfortranarray,
        lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
        lambda a: a.repeat(2, axis=1)[:, ::2],
        lambda a: a.astype(">f4"),
        lambda a: a.astype(">i8"),
        lambda a: a.astype(np.longdouble),
        lambda a: a.astype(object),
        lambda a: np.rec.fromarrays(a.T),
        lambda a: np.ma.array(np.matrix(a), mask=False),
        np.ndarray.tolist,
        np.matrix,
        np.ma.array,
        read_only,
        unaligned,
    ],
)
def test_any_layout_reads_alike(hold):
    table = read_table(hold(X), Schema(4))
    assert_reads_as(table, X)
    block = table.dense(ALL, ALL)
    assert type(block) is np.ndarray and block.flags.aligned and block.dtype.isnative
    assert_reads_as(load(hold(X)).tables[0], X)


@pytest.mark.parametrize("dtype", [*"?bBhHefiIqQd"])
def test_float32_only_where_it_is_exact(dtype, device):
    table = read_table(device.asarray(X.astype(dtype)), Schema(4))
    assert table.dtype == ("f4" if dtype in "?bBhHef" else "f8")
    assert table.on_gpu == (device.kind == "cuda")
    np.testing.assert_array_equal(to_host(table.dense(ALL, ALL)), X.astype(dtype))


def test_floats_are_read_in_place(tmp_path):
    np.save(tmp_path / "X.npy", X.astype("f4"))
    for held in (X.astype("f8"), np.load(tmp_path / "X.npy", mmap_mode="r")):
        assert np.shares_memory(load(held).tables[0].dense(slice(1, 3), slice(2, 4)), held)


@pytest.mark.parametrize("dtype", [int, float, object])
def test_masked_values_are_missing(dtype):
    masked = np.ma.array(X.astype(dtype), mask=X == 3)
    assert_reads_as(load(masked).tables[0], np.where(X == 3, NAN, X))


def test_objects_are_numbers_or_text_column_by_column():
    rows = [[1, "b", None, True], [Decimal("2.5"), NAN, None, NAN], [pd.NA, "a", None, False]]
    shard = load(rows)
    assert shard.schema == Schema(4, None, {1: ("a", "b")}, {2: "empty"})
    expected = [[1, 1, NAN, 1], [2.5, NAN, NAN, NAN], [NAN, 0, NAN, 0]]
    assert_reads_as(shard.tables[0], expected)


@pytest.mark.parametrize("dtype", ["U", "S", "T", object])
def test_text_arrays_are_categorical(dtype):
    shard = load(np.array([["b", "10"], ["a", "9"], ["b", "9"]], dtype))
    assert shard.schema.categories == {0: ("a", "b"), 1: ("10", "9")}
    assert_reads_as(shard.tables[0], [[1, 0], [0, 1], [1, 1]])


@pytest.mark.parametrize("choice", [[1], np.array([1]), [False, True], np.array([False, True])])
def test_chosen_columns_of_numbers_are_categorical(choice, device):
    held = np.array([[7, 10**9], [8, NAN], [9, -0.0], [9, 0.5], [9, 0.0]])
    shard = load(device.asarray(held), categorical_features=choice)
    assert repr(shard.schema.categories) == "{1: (0, 0.5, 1000000000)}"
    assert_reads_as(shard.tables[0], [[7, 2], [8, NAN], [9, 0], [9, 1], [9, 0]])
    later = device.asarray(np.array([[1, 10**9], [1, 5]]))
    np.testing.assert_array_equal(read(later, shard.schema), [[1, 2], [1, NAN]])


def test_large_integer_categories_stay_apart(device):
    ids = np.array([[2**62 + 1], [2**62], [2**62 + 1]])
    assert values(load(device.asarray(ids), categorical_features=[0])).tolist() == [[1], [0], [1]]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ([4], "no column 4"),
        ([-1], "no column -1"),
        (["a"], "no names"),
        ([True], "mask of 1"),
        ([0.5], "neither the name nor the index"),
    ],
)
def test_bad_choice_of_categorical_columns(choice, message):
    with pytest.raises((TypeError, ValueError), match=f"categorical_features.*{message}"):
        load(X, categorical_features=choice)


def test_float32_denormals_survive_on_either_device(device):
    tiny = np.array([1e-45, -1e-40, 1.1e-38, 1.2e-38, 0, 3], np.float32)
    exact, held = tiny.astype(float), device.asarray(tiny)
    shard = load(
        device.asarray(np.c_[tiny, tiny]), held, base_margin=held, categorical_features=[1]
    )
    assert shard.schema.categories[1] == tuple(sorted(exact))
    for found in (shard.info.target[0], shard.info.base_margin[0], values(shard)[:, 0]):
        np.testing.assert_array_equal(to_host(found), exact)
    weighted = load(device.asarray(tiny[:, None]), sample_weight=device.asarray(abs(tiny)))
    np.testing.assert_array_equal(to_host(weighted.info.weight), abs(exact[exact != 0]))
    np.testing.assert_array_equal(values(weighted)[:, 0], exact[exact != 0])


def test_device_data_stays_on_its_device(device):
    y, weight = np.array([5, 900, 5, 7, 7, 5]), np.array([1, 2, 0, 1, 1, 3])
    shard = load(*map(device.asarray, (X, y, weight, np.ones((6, 3)), y)), **CLASSIFY)
    for array in (shard.info.target, shard.info.weight, shard.info.base_margin, shard.info.qid):
        assert is_on_gpu(array) == (device.kind == "cuda") and array.flags.c_contiguous
    assert to_host(shard.info.target).tolist() == [[0, 2, 1, 1, 0]]
    assert to_host(shard.info.qid).tolist() == [5, 900, 7, 7, 5]
    assert_reads_as(shard.tables[0], X[weight > 0])


def test_a_table_moves_to_a_device(device):
    table = load(np.c_[X, X[:, 0] * 9], categorical_features=[4]).tables[0]
    moved = table.on(device)
    assert moved.on_gpu == (device.kind == "cuda")
    assert_reads_as(moved, table.dense(ALL, ALL))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (X[0], ValueError, "Reshape your data"),
        (X[None], ValueError, r"shape \(1, 6, 4\)"),
        (X[:, :3], ValueError, r"X has 3 features, but \w+ is expecting 4 features as input"),
        (X * 1j, ValueError, "Complex data not supported"),
        ([[1, 2, 3, {}]], TypeError, "column 3.*argument must be .* string.* number"),
        ([[1, 2, 3, 4], [1, 2, "3", 4]], TypeError, "column 2.*mix numbers and text"),
        ([[1, "2", 3, 4]], TypeError, "column 1.*holds text, but held numbers"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_bad_features(bad, error, message):
    with pytest.raises(error, match=message):
        read_table(bad, Schema(4))


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "u8", "f2", "f4", "f8", ">f8"])
def test_a_few_rows_get_the_codes_that_many_do(dtype):
    kind = np.dtype(dtype).kind
    large = [2**60, 2**60 + 1] if dtype in ("i8", "u8") else []
    column = np.array(
        [0, 1, 3, 7, *large, *([-0.0, 0.5, np.nan, np.inf] if kind == "f" else [])], dtype
    )
    few, schema = np.column_stack([column, column]), Schema(2, None, {1: (0, 0.5, 3, 2**60 + 1)})
    few = few.astype(dtype)
    short, long = (read_table(X, schema).dense(ALL, ALL) for X in (few, np.tile(few, (40, 1))))
    np.testing.assert_array_equal(short, long[: len(few)])
    assert short[0, 1] == 0 and np.isnan(short[1, 1])
