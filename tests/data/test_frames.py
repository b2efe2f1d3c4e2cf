import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpugbm.data.schema import Schema
from gpugbm.data.tables.read import read_table
from tests.data.loading import ALL, assert_reads_as, load, load_on_ranks, partition_of, read, values

NAN = np.nan


def containers(table):
    """An Arrow table as each library would hold it."""
    yield table
    yield pa.concat_tables([table[:1], table[1:1], table[1:]])
    yield table.to_batches()[0]
    yield pl.from_arrow(table)
    yield table.to_pandas(types_mapper=pd.ArrowDtype)
    yield table.to_pandas()
    yield table.to_pandas().astype(object)


def one_column(array):
    return containers(pa.table({"a": array}))


def assert_column(frame, expected, categories=None, **params):
    shard = load(frame, **params)
    assert repr(shard.schema.categories.get(0)) == repr(categories)
    assert_reads_as(shard.tables[0], np.array(expected, float)[:, None])


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
)
def test_numbers_with_and_without_gaps(dtype):
    for mask in ([False] * 3, [False, True, False]):
        array = pa.array(np.array([1, 1, 0], dtype), mask=np.array(mask))
        expected = np.where(mask, NAN, [1, 1, 0])
        for frame in one_column(array):
            assert_column(frame, expected)
        assert_column(pa.table({"a": array}).to_pandas().convert_dtypes(), expected)


def test_numbers_of_mixed_dtypes_keep_every_digit():
    columns = {
        "a": np.array([0.1, 3e38], "f4"),
        "b": np.array([20180130, 20180131], "i4"),
        "c": np.array([2**53 + 3, -1]),
        "d": np.array([2**64 - 1, 0], "u8"),
        "e": np.array([True, False]),
        "f": np.array([np.inf, 0.1]),
    }
    for names in ("abcdef", "ab", "ae", "cd"):
        expected = np.column_stack([columns[name].astype(float) for name in names])
        for frame in containers(pa.table({name: columns[name] for name in names})):
            assert_reads_as(load(frame).tables[0], expected)


def test_decimals_become_the_nearest_float():
    rng = np.random.default_rng(0)
    decimals = [Decimal(int(digits)).scaleb(-7) for digits in rng.integers(-(10**18), 10**18, 300)]
    for frame in one_column(pa.array([*decimals, None])):
        assert_column(frame, [*map(float, decimals), NAN])


@pytest.mark.parametrize("repeats", [1, 300])  # few rows and many take different paths
def test_text_and_its_categorical_twin_are_one_column(repeats):
    text = ["b", None, "a\0", "", "a", "é", "nan"] * repeats
    expected, categories = [3, NAN, 2, 0, 1, 5, 4] * repeats, ("", "a", "a\0", "b", "nan", "é")
    levels = pd.Index(["unused", *categories[::-1]], dtype=object)
    codes = [-1 if value is None else list(levels).index(value) for value in text]
    frames = [
        *one_column(pa.array(text)),
        *one_column(pa.array(text, pa.large_binary())),
        pa.table({"a": pa.array(text, pa.string_view())}),
        pa.table(
            {"a": pa.chunked_array(pa.array(x).dictionary_encode() for x in (text[:3], text[3:]))}
        ),
        pd.DataFrame({"a": pd.array(text, "string[python]")}),
        pd.DataFrame({"a": pd.Categorical.from_codes(codes, levels)}),
        pl.DataFrame({"a": pl.Series(text, dtype=pl.Categorical)}),
        pl.DataFrame({"a": pl.Series(text, dtype=pl.Enum(list(levels)))}),
    ]
    for frame in frames:
        assert_column(frame, expected, categories)


def test_categories_of_integers():
    numbers = [30, None, 10, 30]
    for frame in (
        pd.DataFrame({"a": pd.Categorical(numbers, categories=[30, 20, 10])}),
        pd.DataFrame({"a": pd.Series(numbers).astype("category")}),
        pa.table({"a": pa.array(numbers).dictionary_encode()}),
    ):
        assert_column(frame, [1, NAN, 0, 1], (10, 30))
        assert_column(frame, [30, NAN, 10, 30], categorical_features=[])
    for frame in one_column(pa.array(numbers)):
        assert_column(frame, [1, NAN, 0, 1], (10, 30), categorical_features=["a"])


def test_uuids_are_text():
    ids = [uuid.UUID(int=2), None, uuid.UUID(int=1)]
    arrow = pa.array([one and one.bytes for one in ids], pa.uuid())
    for frame in (pd.DataFrame({"a": ids}), pa.table({"a": arrow})):
        assert_column(frame, [1, NAN, 0], (str(ids[2]), str(ids[0])))


def test_other_pandas_dtypes():
    bins = pd.cut([7, NAN, 1], [0, 5, 10])
    for held in (bins, pd.arrays.IntervalArray(bins.astype(object))):
        assert_column(pd.DataFrame({"a": held}), [1, NAN, 0], ("(0, 5]", "(5, 10]"))
    months = pd.PeriodIndex(["1970-02", None], freq="M")
    assert_column(pd.DataFrame({"a": months}), [31 * 86_400, NAN])
    assert_column(pd.DataFrame({"a": pd.arrays.SparseArray([0, 3, 0])}), [0, 3, 0])


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_an_instant_is_one_float_whatever_the_unit_or_zone(zone):
    milliseconds = np.random.default_rng(0).integers(-(10**12), 4 * 10**12, 100)
    instants = np.append(milliseconds.astype("M8[ms]"), np.datetime64("NaT", "ms"))
    expected = np.append(milliseconds // 1000 + milliseconds % 1000 / 1000, NAN)
    for unit in ("ms", "us", "ns"):
        for frame in one_column(pa.array(instants).cast(pa.timestamp(unit, zone))):
            assert_column(frame, expected)
        for frame in one_column(pa.array(instants - np.datetime64(0, "s")).cast(pa.duration(unit))):
            assert_column(frame, expected)


def test_dates_are_midnights_and_times_of_day_are_durations():
    dates = [dt.date(1970, 1, 2), None, dt.date(9999, 12, 31)]
    for dtype in (pa.date32(), pa.date64(), pa.timestamp("s")):
        for frame in one_column(pa.array(dates).cast(dtype)):
            assert_column(frame, [86_400, NAN, 253_402_214_400])
    for frame in one_column(pa.array([dt.time(1, 0, 0, 500_000), None])):
        assert_column(frame, [3600.5, NAN])


FRAME = pd.DataFrame(
    {"n": [1.0, 2.0], "t": ["b", "a"], "d": np.array([1, 2], "M8[s]"), "m": [5, 6]}
)


def test_columns_match_by_name_and_categories_by_value():
    schema = load(FRAME).schema
    later = FRAME[["m", "d", "t", "n"]].assign(extra=[[1], [2]], t=pd.Categorical(["new", "b"]))
    for frame in containers(pa.Table.from_pandas(later)):
        assert_reads_as(read_table(frame, schema), [[1, NAN, 1, 5], [2, 1, 2, 6]])
    np.testing.assert_array_equal(read(FRAME.to_numpy(), schema), read(FRAME, schema))
    assert read(FRAME[:0], schema).shape == (0, 4)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (FRAME.drop(columns="t"), "lacks columns of the training data: 't'"),
        (FRAME[["n", "t", "d", "m", "n"]], "more than one column named 'n'"),
        (FRAME.assign(t=[0, 1]), "column 't': It holds numbers, but held text"),
        (FRAME.assign(d=[0, 1]), "column 'd': It holds numbers, but held dates"),
        (FRAME.assign(n=["1", "2"]), "column 'n': It holds text, but held numbers"),
        (np.ones((2, 4)), "column 't': It holds numbers"),
        (pl.from_pandas(FRAME).lazy(), "Collect it first"),
    ],
)
def test_mismatch_at_predict(later, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_table(later, load(FRAME).schema)


def test_labels_that_are_not_text():
    assert load(pd.DataFrame(np.ones((1, 2)))).schema.names is None
    frame = pd.DataFrame([[1, 2, "x"]], columns=[7, ("a", "b"), "c"])
    schema = load(frame).schema
    assert schema.names == ("7", "('a', 'b')", "c")
    assert read(frame.iloc[:, ::-1], schema).tolist() == [[1, 2, 0]]


@pytest.mark.parametrize(
    "frame",
    [
        *one_column(pa.array([[1], [2]])),
        *one_column(pa.array([{"x": 1}, {"x": 2}])),
        pd.DataFrame({"a": [1, "x"]}),
        pd.DataFrame({"a": [1j, 2]}),
        pd.DataFrame({"a": pd.Categorical([1, "x"])}),
        pd.DataFrame([[1, 2]], columns=["a", "a"]),
        pa.table([[1], [2]], names=["a", "a"]),
    ],
)
def test_a_column_that_cannot_be_used_is_named(frame):
    with pytest.raises((TypeError, ValueError), match="'a'"):
        load(frame)


@pytest.mark.parametrize(
    "nulls",
    [
        pd.DataFrame({name: [NAN, NAN] for name in FRAME}),
        pd.DataFrame({name: [None, None] for name in FRAME}),
        pd.DataFrame({name: [pd.NaT, pd.NaT] for name in FRAME}),
        pd.DataFrame({name: pd.Categorical([None, None], ["z"]) for name in FRAME}),
        pl.DataFrame({name: [None, None] for name in FRAME}),
        pa.table({name: pa.nulls(2) for name in FRAME}),
        pa.table({name: pa.nulls(2, pa.string()) for name in FRAME}),
    ],
)
def test_a_partition_of_nulls_fits_any_kind(nulls):
    empty, full = load_on_ranks([[partition_of(nulls, 0)], [partition_of(FRAME, 1)]])
    assert empty.schema == full.schema == load(FRAME).schema
    assert np.isnan(values(empty)).all()
    later = read(FRAME, load(nulls).schema)
    np.testing.assert_array_equal(later, [[1, NAN, NAN, 5], [2, NAN, NAN, 6]])


def test_partitions_may_order_their_columns_differently():
    first, second = load_on_ranks(
        [[partition_of(FRAME.iloc[:, ::-1], 1)], [partition_of(FRAME, 0)]]
    )
    assert first.schema.names == tuple(FRAME)
    np.testing.assert_array_equal(values(first), values(second))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (FRAME.assign(t=[1, 2]), "column 't' holds text in partition 0 but numbers in partition 4"),
        (FRAME.astype({"m": "category"}), "'m' holds numbers .* but numbers as categories"),
        (
            FRAME.rename(columns={"n": "N"}),
            "columns of partition 4 and partition 0 differ: 'N', 'n'",
        ),
    ],
)
def test_partitions_that_disagree(other, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_on_ranks([[partition_of(FRAME, 0)], [partition_of(other, 4)]])


def test_a_frame_of_one_dtype_is_read_in_place():
    array = np.ones((10, 5), np.float32)
    table = read_table(pd.DataFrame(array, copy=False), Schema(5))
    for rows, columns in [(slice(2, 4), ALL), (ALL, slice(1, 3))]:
        assert np.shares_memory(table.dense(rows, columns), array)


@pytest.mark.parametrize("column", [["b", "a"], [Decimal(1), Decimal(0)], [1, None], [True, None]])
def test_names_that_polars_could_take_for_patterns(column):
    names = ["", "*", "^a.*$", "ab", "column_0"]
    table = pa.table({name: (column[::-1] if name == "ab" else column) * 600 for name in names})
    expected = load(table)
    frame = pl.DataFrame({name: table[name].to_pylist() for name in names[::-1]})
    assert_reads_as(read_table(frame, expected.schema), values(expected))
