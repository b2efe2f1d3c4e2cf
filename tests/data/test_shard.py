import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.class_weight import compute_class_weight

from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.data.schema import Schema
from gpugbm.data.shard import read_eval_shard, read_training_shard
from gpugbm.data.tables import subset
from gpugbm.limits import MAX_CLASSES, MAX_COLUMNS
from gpugbm.params import Params
from gpugbm_kernels.device import to_host
from tests.data.loading import (
    CLASSIFY,
    assert_reads_as,
    load,
    load_on_ranks,
    load_partitions,
    values,
)
from tests.ranks import on_ranks

X = np.arange(8.0).reshape(4, 2)
Y = np.array([0, 1, 1, 0])
NAN = np.nan
HOLDERS = [
    list,
    np.array,
    lambda y: np.array(y, object),
    pd.Series,
    pd.Index,
    pd.array,
    pd.Categorical,
    pd.DataFrame,
    lambda y: pd.Series(y).convert_dtypes(dtype_backend="pyarrow"),
    pl.Series,
    lambda y: pl.DataFrame({"y": y}),
    pa.array,
    lambda y: pa.chunked_array([y[:1], y[1:]]),
    lambda y: pa.array(y).dictionary_encode(),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_labels_of_any_type_in_any_container(hold):
    for low, high, kind in [
        ("no", "yes", "O"),
        (False, True, "b"),
        (-1, 1, "i"),
        (3, 2**60 + 1, "i"),
    ]:
        shard = load(X, hold([high, low, low, high]), **CLASSIFY)
        assert shard.info.classes.tolist() == [low, high] and shard.info.classes.dtype.kind == kind
        assert shard.info.target.tolist() == [[1, 0, 0, 1]] and shard.info.target.dtype == float


@pytest.mark.parametrize("hold", HOLDERS)
def test_numbers_in_any_container(hold):
    given = [1.5, 2.0, 0.25, 4.0]
    info = load(X, hold(given), hold(given), hold(given)).info
    assert info.target.tolist() == info.base_margin.tolist() == [info.weight.tolist()] == [given]


def test_unused_levels_are_not_classes():
    y = pd.Categorical(list("zaaz"), categories=list("zma"))
    assert load(X, y, **CLASSIFY).info.classes.tolist() == ["a", "z"]


def test_several_targets_are_copied_target_by_target():
    for y in (X, np.asfortranarray(X), pd.DataFrame(X), pl.DataFrame(X), X[:, 0].copy()):
        target = load(X, y).info.target
        np.testing.assert_array_equal(target, np.asarray(y).reshape(4, -1).T)
        assert target.flags.c_contiguous and not np.shares_memory(target, np.asarray(y))


def test_a_column_vector_of_labels_warns():
    with pytest.warns(DataConversionWarning, match="A column-vector y was passed"):
        assert load(X, Y[:, None], **CLASSIFY).info.target.tolist() == [Y.tolist()]


def test_rows_of_zero_weight_are_absent_from_everything():
    frame = pd.DataFrame({"a": list("pqrq"), "b": [None, None, "x", None], "c": [NAN, NAN, 1, NAN]})
    y, weight, margin = ["n", "y", None, "n"], [1, 2, 0, 3], [1, 2, NAN, 4]
    shard = load(frame, y, weight, margin, [7, 7, None, 8], **CLASSIFY)
    assert shard.schema == Schema(3, ("a", "b", "c"), {0: ("p", "q")}, {1: "empty", 2: "empty"})
    assert shard.info.n_rows == shard.info.n_global_rows == 3
    assert shard.info.classes.tolist() == ["n", "y"]
    assert shard.info.weight.tolist() == [1, 2, 3]
    assert shard.info.base_margin.tolist() == [[1, 2, 4]]
    assert shard.info.qid.tolist() == [7, 7, 8]
    assert_reads_as(shard.tables[0], [[0, NAN, NAN], [1, NAN, NAN], [1, NAN, NAN]])


def test_rows_of_nonzero_weight_are_picked_across_blocks(monkeypatch):
    monkeypatch.setattr(subset, "BLOCK_CELLS", 20)
    rng = np.random.default_rng(0)
    features, weight = rng.random((200, 3)), rng.random(200) < 0.3
    assert_reads_as(load(features, sample_weight=weight).tables[0], features[weight])


def test_zero_weights_do_not_copy_the_features():
    features = np.ones((20_000, 200), np.float32)
    tracemalloc.start()
    load(features, sample_weight=np.arange(20_000) % 9)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < features.nbytes / 8


def test_class_weights_multiply_sample_weights(device):
    y = device.asarray(np.array([0, 1, 2, 3]))
    shard = load(X, y, [1, 2, 3, 4], class_weight={1: 10, 2: 0}, **CLASSIFY)
    assert to_host(shard.info.weight).tolist() == [1, 20, 4]
    assert shard.info.classes.tolist() == [0, 1, 3]


@pytest.mark.parametrize("weight", [None, np.array([0.5, 2, 3, 1, 1, 7])])
def test_balanced_weights_are_scikit_learns_over_all_ranks(weight):
    y, cuts = np.array([0, 0, 0, 1, 2, 2]), (slice(0, 3), slice(3, 6))
    partitions = [
        [Partition(np.ones((3, 1)), y[rows], weight if weight is None else weight[rows])]
        for rows in cuts
    ]
    shards = load_on_ranks([*partitions, []], class_weight="balanced", **CLASSIFY)
    by_class = compute_class_weight("balanced", classes=np.arange(3), y=y, sample_weight=weight)
    expected = by_class[y] * (1 if weight is None else weight)
    np.testing.assert_allclose(
        np.concatenate([s.info.weight for s in shards]), expected, rtol=1e-15
    )


def test_ranks_agree_whatever_they_hold():
    def filled(index, labels):
        n = len(labels)
        frame = pd.DataFrame({"a": labels, "b": np.full(n, index)})
        return Partition(frame, labels, np.ones(n), np.zeros((n, 3)), ["q"] * n, index)

    meaningless = Partition(pd.DataFrame({"a": [], "z": []}), np.empty(0, complex), index=1)
    weightless = replace(filled(3, ["ghost"]), sample_weight=[0])
    by_rank = [
        [filled(5, ["c"]), meaningless, filled(0, ["b", "b"])],
        [],
        [Partition([], [], index=2), weightless],
        [filled(4, ["a", "a", "a"])],
    ]
    shards = load_on_ranks(by_rank, **CLASSIFY)
    row_ranges = [shard.info.row_ranges for shard in shards]
    assert row_ranges == [(range(5, 6), range(2)), (), (), (range(2, 5),)]
    assert values(shards[0]).tolist() == [[2, 5], [1, 0], [1, 0]]
    assert shards[0].info.target.tolist() == [[2, 1, 1]]
    assert shards[0].info.qid[0] == shards[3].info.qid[0]
    for shard, n_rows in zip(shards, [3, 0, 0, 3], strict=True):
        assert shard.schema == Schema(2, ("a", "b"), {0: ("a", "b", "c")})
        assert shard.info.classes.tolist() == ["a", "b", "c"] and shard.info.n_global_rows == 6
        assert (shard.info.target.shape, shard.info.base_margin.shape) == ((1, n_rows), (3, n_rows))
        assert shard.info.weight.shape == shard.info.qid.shape == (n_rows,)


def test_two_collective_calls_read_the_training_data():
    def count_calls(collective):
        partitions = [
            Partition(pd.DataFrame({"a": list("abab"), "b": Y}), Y, index=collective.rank)
        ]
        read_training_shard(partitions, Params(**CLASSIFY), collective, [])
        return collective.calls

    assert on_ranks(2, count_calls) == [2, 2]


def test_equal_query_ids_get_equal_numbers():
    days = np.array([3, 1, 3, 2], "M8[D]")
    for qid in (list("cacb"), [2.5, 1, 2.5, 7], days, np.array([2**63, 1, 2**63, 2], "u8")):
        first, second, third, fourth = load(X, qid=qid).info.qid
        assert first == third and len({first, second, fourth}) == 3
    assert load(X, qid=[3.0, 1.0, 3.0, 2.0]).info.qid.tolist() == [3, 1, 3, 2]


def load_with_eval(training, evaluation, **params):
    params, alone = Params(**params), SingleRank()
    shard = read_training_shard([training], params, alone, [])
    info = shard.info.with_outputs(1)
    return read_eval_shard("valid", [evaluation], params.task, shard.schema, info, alone)


def test_eval_sets_are_read_under_the_training_schema_and_classes():
    training = Partition(pd.DataFrame({"a": list("xyxy"), "b": Y}), list("nyyn"))
    evaluation = Partition(pl.DataFrame({"b": [5, 6], "a": ["new", "y"]}), ["y", "y"])
    shard = load_with_eval(training, evaluation, class_weight={"y": 5}, **CLASSIFY)
    assert_reads_as(shard.tables[0], [[NAN, 5], [1, 6]])
    assert shard.info.target.tolist() == [[1, 1]] and shard.info.weight is None


@pytest.mark.parametrize(
    ("evaluation", "params", "message"),
    [
        (
            Partition(X, [0, 1, 2, 0], index=3),
            CLASSIFY,
            "partition 3 of eval set 'valid': y holds 2",
        ),
        (Partition(X[:, :1], Y), {}, "eval set 'valid': X has 1 features"),
        (Partition(X[:0], Y[:0]), {}, "eval set 'valid': X has 0 sample"),
        (Partition(X, X), {}, "eval set 'valid': y has 2 column"),
    ],
)
def test_bad_eval_set(evaluation, params, message):
    with pytest.raises(ValueError, match=message):
        load_with_eval(Partition(X, Y), evaluation, **params)


def test_a_given_schema_and_classes_are_kept_and_checked():
    given = {
        "schema": Schema(1, None, {0: ("a", "m", "z")}),
        "classes": ("p", "q", "r"),
        **CLASSIFY,
    }
    shard = load([["z"], ["new"]], ["r", "r"], **given)
    assert shard.schema == Schema(1, None, {0: ("a", "m", "new", "z")})
    assert shard.info.classes.tolist() == ["p", "q", "r"]
    assert shard.info.target.tolist() == [[2, 2]]
    assert_reads_as(shard.tables[0], [[3], [2]])
    with pytest.raises(ValueError, match="y holds 's', but the model's classes"):
        load([["z"]], ["s"], **given)
    with pytest.raises(ValueError, match="expecting 1 features"):
        load([["z", "z"]], ["p"], **given)


@pytest.mark.parametrize(
    ("change", "params", "message"),
    [
        ({"y": Y[:3]}, {}, "X has 4 rows, but y has 3"),
        ({"X": X[:0]}, {}, "X has 0 rows, but y has 4"),
        ({"X": X[:, :0]}, {}, r"0 feature\(s\) \(shape=\(4, 0\)\) while a minimum of 1 is"),
        ({"X": X[:, :1]}, {}, "X has 1 features"),
        ({"y": [0, NAN, 1, np.inf]}, {}, "y is missing, NaN or infinite at row 1 and 1 more"),
        ({"y": pd.array([0, 1, None, 1])}, {}, "y is missing.* at row 2"),
        ({"y": np.ma.array(Y, mask=[0, 0, 0, 1])}, CLASSIFY, "y is missing.* at row 3"),
        ({"y": [0, NAN, 1, 1]}, {**CLASSIFY, "class_weight": {0: 2}}, "y is missing.* at row 1"),
        ({"y": [0, np.inf, 1, 1]}, CLASSIFY, "infinite"),
        ({"y": [0, 0.5, 1, 1]}, CLASSIFY, "Unknown label type: continuous"),
        ({"y": X + 2}, CLASSIFY, "says by 0 and 1 which labels"),
        ({"y": X}, {}, "y has 2 column"),
        ({"y": Y * 1j}, {}, "Complex data not supported"),
        ({"y": list("abab")}, {}, "y must hold numbers, not text"),
        ({"y": list("abab")}, CLASSIFY, "y holds text"),
        ({"y": ["a", 1, "a", 1]}, CLASSIFY, "mix numbers and text"),
        ({"sample_weight": [1, 1, -1, 1]}, {}, "sample_weight is negative at row 2"),
        ({"sample_weight": [1, np.inf, 1, 1]}, {}, "sample_weight is .*infinite at row 1"),
        ({"sample_weight": X}, {}, "sample_weight should be a 1d array"),
        ({"sample_weight": 2.0}, {}, "a value for each row"),
        ({"sample_weight": [1, 1, 1, 1]}, {}, "sample_weight has 1 column"),
        ({"base_margin": [0, 0, 0, -np.inf]}, {}, "base_margin is .*infinite at row 3"),
        ({"qid": [1, 1, None, 2]}, {}, "qid is missing"),
    ],
)
def test_errors_name_the_partition(change, params, message):
    by_rank = [[Partition(X, Y, index=0)], [replace(Partition(X, Y, index=7), **change)]]
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        load_on_ranks(by_rank, **params)
    assert "partition 7" in str(caught.value)


@pytest.mark.parametrize(
    ("partitions", "params", "message"),
    [
        ([], {}, "0 sample"),
        ([Partition(X[:0], [])], {}, "0 sample"),
        ([Partition(X, Y, np.zeros(4))], {}, "weight is zero"),
        ([Partition(X, Y, Y)], CLASSIFY, "only one class, 1,"),
        ([Partition(X, Y)], {**CLASSIFY, "class_weight": {"1": 2}}, "class_weight names '1'"),
        ([Partition(np.broadcast_to(0.0, (2**31, 1)), Y)], {}, "rows on one worker are more than"),
        ([Partition(np.broadcast_to(0.0, (4, MAX_COLUMNS + 1)), Y)], {}, "columns are more than"),
        (
            [Partition(np.ones((MAX_CLASSES + 1, 1)), np.arange(MAX_CLASSES + 1))],
            CLASSIFY,
            "classes are",
        ),
    ],
)
def test_errors_of_the_whole(partitions, params, message):
    with pytest.raises(ValueError, match=message):
        load_partitions(partitions, **params)


def test_an_index_in_another_order_is_ambiguous():
    frame, y = pd.DataFrame(X, index=[3, 0, 2, 1]), pd.Series(Y, index=[3, 0, 2, 1])
    with pytest.raises(ValueError, match=r"index of y .* another order"):
        load(frame, y.sort_index())
    with pytest.raises(ValueError, match=r"index of sample_weight"):
        load(frame, y, y.sort_index() + 1)
    for unambiguous in (y, y.set_axis([10, 11, 12, 13]), y.set_axis(list("abcd"))):
        assert load(frame, unambiguous).info.target.tolist() == [Y.tolist()]
    labels = pd.CategoricalIndex(list("abcd"))
    load(frame.set_axis(labels), y.set_axis(labels.add_categories("e")))


@pytest.mark.parametrize(
    "hold", [np.asarray, pd.Series, pd.Categorical, pl.Series, pa.array, np.ndarray.tolist]
)
def test_times_as_labels_stay_times(hold):
    y = np.array([2, 0, 2, 0], "M8[s]").astype("M8[us]")
    shard = load(X, hold(y), class_weight={y[0]: 3}, **CLASSIFY)
    assert (shard.info.classes[shard.info.target[0].astype(int)] == y).all()
    assert shard.info.target.tolist() == [[1, 0, 1, 0]]
    assert shard.info.weight.tolist() == [3, 1, 3, 1]
