"""A Dataset gives the fit that its raw data gives, or says why it cannot."""

import copy
import gc
import pickle
import warnings
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.class_weight import compute_sample_weight

from gpugbm import Dataset, EvalSet, GBMClassifier, GBMRanker, GBMRegressor, cv
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.data.per_row import read_column
from gpugbm.data.shard import read_training_shard
from gpugbm.estimators.dataset import handle_of, make_dataset
from gpugbm.estimators.execution import Execution
from gpugbm.fold_plan import FoldPlan
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training.binned_shard import BinnedShard
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm.training.prepare import prepare
from gpugbm_kernels.cpu import CpuDevice
from tests.matrix import FEATURES
from tests.ranks import on_ranks

N = 300
TINY = {"n_estimators": 3, "max_depth": 3, "device": "cpu"}
ESTIMATORS = {"regression": GBMRegressor, "classification": GBMClassifier, "ranking": GBMRanker}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3))
Y = np.digitize(X[:, 0] + RNG.normal(size=N) / 2, [0, 1])
WEIGHT = RNG.integers(0, 4, N).astype(float)
FRAME = pd.DataFrame(
    {"a": X[:, 0], "town": RNG.choice(["Oslo", "Lima"], N), "shop": np.arange(N) % 5}
)


def fingerprint(model, *data, **arguments):
    return model.fit(*data, **arguments).booster_.fingerprint


@pytest.mark.parametrize("name", [n for n in FEATURES if "class_weight" not in FEATURES[n].params])
def test_each_feature_has_the_fingerprint_of_the_raw_fit(name):
    feature = FEATURES[name]
    data, params = feature.data(), feature.all_params()
    model = ESTIMATORS[feature.task](**params, device="cpu")
    dataset = Dataset(
        **data, max_bin=model.max_bin, categorical_features=model.categorical_features
    )
    assert fingerprint(model, dataset) == fingerprint(model, **data)


def test_one_dataset_serves_each_task_in_turn():
    with Dataset(FRAME, Y, WEIGHT) as data:
        for estimator in (GBMClassifier, GBMRegressor, GBMClassifier):
            model = estimator(**TINY)
            assert fingerprint(model, data) == fingerprint(model, FRAME, Y, WEIGHT)
        assert make_pipeline(model).fit(data)[-1].feature_names_in_.tolist() == list(FRAME)
        assert repr(data) == "<Dataset: 300 rows of 3 columns, max_bin=256, in this process>"


@pytest.mark.gpu
def test_the_bins_move_to_the_device_of_each_fit():
    import cupy

    rare = RNG.normal(size=(N, 40)) * (RNG.random((N, 40)) < 0.02)
    wide, options = np.hstack([X, rare]), {"n_estimators": 1, "max_depth": 2, "max_bin": 16}
    expected = fingerprint(GBMClassifier(**options, device="cpu"), wide, Y > 0, WEIGHT)
    with Dataset(*map(cupy.asarray, (wide, Y > 0, WEIGHT)), max_bin=16) as data:
        for kind in ("cuda", "cpu", "cuda"):
            model = GBMClassifier(**options, device=kind, class_weight={True: 1})
            assert fingerprint(model, data) == expected
            assert handle_of(data)._shard.is_on(CpuDevice(1)) == (kind == "cpu")


@pytest.mark.parametrize(
    "hold", [np.asarray, pl.Series, pa.array, lambda y: pd.Series(y, copy=False)]
)
def test_it_neither_refers_to_the_data_nor_sees_it_change(hold):
    table = np.asfortranarray(np.column_stack([X, Y, WEIGHT]))
    data = Dataset(table[:, :3], hold(table[:, 3]), hold(table[:, 4]))
    table[:] = 0
    reference = weakref.ref(table)
    del table
    gc.collect()
    assert reference() is None
    model = GBMRegressor(**TINY)
    assert fingerprint(model, data) == fingerprint(model, X, Y, WEIGHT)


def test_sparse_rows_and_labels_that_are_missing_under_a_zero_weight():
    sparse = scipy.sparse.csr_array(X * (X > 1))
    labels = np.where(WEIGHT > 0, np.array(["a", "b", "c"], object)[Y], None)
    model = GBMClassifier(**TINY)
    expected = fingerprint(model, sparse, labels, WEIGHT)
    assert fingerprint(model, Dataset(sparse, labels, WEIGHT)) == expected
    assert model.classes_.tolist() == ["a", "b", "c"]
    with pytest.raises(TypeError, match="y must hold numbers"):
        GBMRegressor(**TINY).fit(Dataset(sparse, labels, WEIGHT))


def test_warnings_metrics_and_checkpoint_names_are_those_of_the_raw_fit(tmp_path):
    frame = FRAME.assign(nothing=np.nan)
    eval_set = [(frame[::-1], Y[::-1])]

    def outcome(estimator, folder, *data, **params):
        folder = tmp_path / folder
        model = estimator(**TINY, **params, early_stopping_rounds=2, checkpoint_dir=folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.fit(*data, eval_set=eval_set)
        texts = [str(one.message) for one in caught]
        assert any("that is the training data" in text for text in texts)
        assert any("'nothing'" in text for text in model.report_.notes)
        return texts, model.report_.notes, model.evals_result_, [p.name for p in folder.iterdir()]

    data = Dataset(frame, Y, categorical_features=["shop"])
    for turn, estimator in enumerate([GBMRegressor, GBMClassifier, GBMRegressor]):
        raw = outcome(estimator, f"raw {turn}", frame, Y, categorical_features=["shop"])
        assert outcome(estimator, f"binned {turn}", data) == raw


def test_an_eval_set_with_the_same_targets_is_not_taken_for_the_training_data():
    model = GBMRegressor(**TINY, early_stopping_rounds=5)
    model.fit(Dataset(X, Y), eval_set=[(np.where(X > 2, np.nan, X), Y)])
    assert not model.report_.notes


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.3, 2: 7}])
def test_class_weights_warn_only_if_they_could_move_a_cut(class_weight, tmp_path):
    model, rounded = GBMClassifier(**TINY, class_weight=class_weight), X.round()
    data = Dataset(rounded, Y, WEIGHT)
    model.set_params(checkpoint_dir=tmp_path)
    assert fingerprint(model, data) == fingerprint(model, rounded, Y, WEIGHT)
    assert len(list(tmp_path.iterdir())) == 1

    model.set_params(checkpoint_dir=None)
    with pytest.warns(UserWarning, match="cut into bins without class_weight"):
        model.fit(Dataset(X, Y))
    if isinstance(class_weight, dict):  # the warning's remedy
        remedy = Dataset(X, Y, compute_sample_weight({1: 1} | class_weight, Y))
        assert fingerprint(GBMClassifier(**TINY), remedy) == fingerprint(model, X, Y)


def test_a_warm_start_goes_on_over_the_bins_or_is_refused():
    data, model = Dataset(FRAME, Y), GBMClassifier(**TINY, warm_start=True).fit(FRAME, Y)
    longer = GBMClassifier(**TINY | {"n_estimators": 5})
    assert fingerprint(model.set_params(n_estimators=5), data) == fingerprint(longer, FRAME, Y)
    model.set_params(n_estimators=6)
    with pytest.raises(ValueError, match=r"warm_start .* splits column 'a' inside"):
        model.fit(Dataset(FRAME.assign(a=FRAME["a"] + 1e-3), Y))
    with pytest.raises(ValueError, match=r"warm_start .* columns or categories differ"):
        model.fit(Dataset(FRAME.replace("Oslo", "Pune"), Y))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (GBMRegressor(max_bin=64), {}, "max_bin is 64, but .* max_bin=256"),
        (GBMRegressor(categorical_features=None), {}, "categorical_features .* 'shop'"),
        (GBMRegressor(categorical_features=["a", "shop"]), {}, "categorical_features .* 'a'"),
        (GBMClassifier(class_weight={0: 0}), {}, "class_weight is zero for 0"),
        (GBMClassifier(class_weight={"0": 2}), {}, "class_weight names '0'"),
        (GBMRanker(), {}, r"Dataset\(X, y, qid=...\)"),
        (GBMRegressor(), {"y": Y}, "so y cannot be passed beside it"),
        (GBMRegressor(), {"sample_weight": WEIGHT}, "so sample_weight cannot"),
        (GBMRanker(), {"qid": Y, "base_margin": Y}, "so base_margin and qid cannot"),
    ],
)
def test_what_contradicts_the_bins_is_refused_by_name(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(Dataset(FRAME, Y, categorical_features=["shop"]), **arguments)


@pytest.mark.parametrize("chosen", ["auto", [2], ["town", "shop"], [False, False, True]])
def test_any_spelling_of_the_same_categorical_columns_is_accepted(chosen):
    data = Dataset(FRAME, Y, categorical_features=["shop"])
    expected = fingerprint(GBMRegressor(**TINY, categorical_features=["shop"]), FRAME, Y)
    assert fingerprint(GBMRegressor(**TINY, categorical_features=chosen), data) == expected


def test_arguments_are_checked_as_for_raw_data():
    with pytest.raises(ValueError, match="has a qid, which only a ranker"):
        GBMRegressor().fit(Dataset(X, Y, qid=Y))
    with pytest.raises(ValueError, match="eval set 'validation_0' has none"):
        GBMRegressor().fit(Dataset(X, Y, base_margin=Y), eval_set=[(X, Y)])
    with pytest.raises(ValueError, match=r"base_margin has 1 column.* 3 output"):
        GBMClassifier().fit(Dataset(X, Y, base_margin=Y))
    with pytest.raises(ValueError, match="X has 300 rows, but y has 299"):
        Dataset(X, Y[1:])
    with pytest.raises(ValueError, match="y is None"):
        Dataset(X, None)
    with pytest.raises(ValueError, match="max_bin must be"):
        Dataset(X, Y, max_bin=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, data: model.predict(data),
        lambda model, data: model.booster_.predict(data),
        lambda model, data: model.score(data),
        lambda model, data: model.fit(data, eval_set=data),
        lambda model, data: model.fit(data, eval_set=[data]),
        lambda model, data: model.fit(X, Y, eval_set=[EvalSet(data, None)]),
        lambda model, data: cross_val_score(model, data),
        lambda model, data: Dataset(data, Y),
        lambda model, data: pickle.dumps(data),
        lambda model, data: copy.deepcopy(data),
    ],
)
def test_it_serves_only_to_train(use):
    data = Dataset(X, Y)
    with pytest.raises(TypeError, match=r"A Dataset (holds only bins|cannot be pickled)"):
        use(GBMRegressor(**TINY).fit(data), data)


def test_closing_frees_the_bins_and_leaves_the_model():
    with Dataset(X, Y) as data:
        model = GBMRegressor(**TINY).fit(data)
        bins = weakref.ref(handle_of(data)._shard._bins.by_column)
    assert bins() is None
    data.close()
    assert pickle.loads(pickle.dumps(model)).predict(X).shape == (N,)
    with pytest.raises(ValueError, match="Dataset is closed"):
        model.fit(data)


def test_y_and_groups_can_be_fetched_whole():
    given = Partition(X, pd.Series(Y), WEIGHT, groups=FRAME["town"])
    handle = handle_of(make_dataset(given, Params(), Execution("cpu")))
    assert (handle.n_rows, handle.arguments) == (N, {"y", "sample_weight", "groups"})
    np.testing.assert_array_equal(handle.fetch("y"), Y)
    np.testing.assert_array_equal(handle.fetch("groups"), FRAME["town"])


def test_each_rank_knows_its_rows_groups_folds_and_positions():
    weight, folds, towns = WEIGHT.copy(), np.arange(N) % 4 - 1, FRAME["town"].to_numpy()
    weight[100:200] = 0
    parts = [
        Partition(X[rows], Y[rows], weight[rows], index=i, groups=towns[rows], folds=folds[rows])
        for i, rows in enumerate(np.split(np.arange(N), [50, 100, 200]))
    ]
    by_rank = [[parts[3], parts[0]], [parts[2]], [parts[1]]]
    shards = on_ranks(3, lambda one: read_training_shard(by_rank[one.rank], Params(), one, []))
    for info in (shard.info for shard in shards):
        np.testing.assert_array_equal(info.positions(), np.flatnonzero(weight)[info.row_numbers()])
        np.testing.assert_array_equal(info.folds, folds[info.positions()])
        np.testing.assert_array_equal(info.groups, read_column("groups", towns)[info.positions()])


@pytest.mark.parametrize("folds", [[0, 0.5], [0, -2], [0, None], ["a", "b"], [0, 1e300]])
def test_folds_are_whole_numbers_from_minus_one(folds):
    with pytest.raises((TypeError, ValueError), match=r"^folds"):
        read_column("folds", folds)


def test_a_job_that_holds_rows_out_is_prepared_without_class_weights(device):
    def prepared(data, class_weight):
        params = Params(task="classification", objective="log_loss", class_weight=class_weight)
        job = Job(params, folds=FoldPlan(2))
        return prepare(job, data, [], device, alone, ObserverProxy(None, alone))[0]

    alone, raw = SingleRank(), [Partition(X, Y)]
    binned = BinnedShard(raw, Params(), device, alone)
    for data in (raw, binned):
        for class_weight in ("balanced", {0: 9}):
            dataset = prepared(data, class_weight)
            assert dataset.info.weight is None
            np.testing.assert_array_equal(dataset.layout.edges, binned.layout.edges)
        with pytest.raises(ValueError, match="class_weight is zero"):
            prepared(data, {0: 0})


def test_targets_in_another_order_are_refused_as_on_raw_data():
    rows = np.random.default_rng(0).normal(size=(60, 2))
    targets, model = pd.DataFrame(rows, columns=["a", "b"]), GBMRegressor(n_estimators=2)
    swapped = rows, targets[["b", "a"]]
    with Dataset(rows, targets) as data:
        with pytest.raises(ValueError, match="columns of y in another order"):
            model.fit(data, eval_set=[swapped])
        for fitted in (model.fit(data), cv(model, rows, targets).estimator):
            with pytest.raises(ValueError, match="columns of y in another order"):
                fitted.score(*swapped)
