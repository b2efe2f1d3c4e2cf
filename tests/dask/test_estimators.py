"""The Dask estimators give the results of the local ones, however the data is partitioned."""

import inspect
import pickle

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, wait
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import gpugbm
from gpugbm import DaskGBMClassifier, DaskGBMRanker, DaskGBMRegressor, EvalSet
from tests.dask.clusters import SMALL, chunked, fingerprint, local_cluster, local_twin, make_rows

X, y = make_rows()
WEIGHT = np.random.default_rng(1).integers(0, 4, len(y)).astype(float)
LABELS = np.array(["low", "middle", "high"])[np.digitize(y, [-0.5, 0.5])]
FRAME = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(len(y)) * 3).assign(y=y, w=WEIGHT)
FEATURES = list("abcdef")


@pytest.fixture(scope="module")
def expected():
    return fingerprint(gpugbm.GBMRegressor(**SMALL).fit(X, y, WEIGHT))


def forget_lengths(array):
    chunks = ((np.nan,) * array.numblocks[0], *array.chunks[1:])
    return array.map_blocks(np.asarray, chunks=chunks)


def in_frames(n_partitions):
    return dd.from_pandas(FRAME, npartitions=n_partitions)


LAYOUTS = {
    "uneven chunks": lambda: chunked((1, 0, 1999, 700, 300), X, y, WEIGHT),
    "fewer chunks than workers": lambda: chunked(2000, X, y, WEIGHT),
    "other chunks": lambda: [*chunked(500, X), *chunked(501, y), *chunked(3000, WEIGHT)],
    "column chunks": lambda: [da.from_array(X, (700, 4)), *chunked(900, y, WEIGHT)],
    "unknown sizes": lambda: map(forget_lengths, [*chunked(400, X), *chunked(650, y, WEIGHT)]),
    "frames": lambda: [in_frames(5)[FEATURES], in_frames(5)["y"], in_frames(3)["w"]],
    "mixed": lambda: [in_frames(4)[FEATURES], *chunked(650, y), WEIGHT.tolist()],
    "memory between whole arrays": lambda: [*chunked(3000, X), y, *chunked(3000, WEIGHT)],
    "memory between chunks": lambda: [*chunked(700, X), y, *chunked(500, WEIGHT)],
    "an array between memory": lambda: [X, *chunked(3000, y), WEIGHT],
    "sparse": lambda: [
        chunked(700, X)[0].map_blocks(scipy.sparse.csr_array),
        *chunked(700, y, WEIGHT),
    ],
    "in memory": lambda: [X, y, WEIGHT],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_local_model(client, expected, layout):
    model = DaskGBMRegressor(**SMALL).fit(*LAYOUTS[layout]())
    assert fingerprint(model) == expected
    assert model.report_.rows == np.count_nonzero(WEIGHT)


class NoHostCopy:
    """As cuDF's objects do, it has a shape but refuses NumPy's functions."""

    def __init__(self, n_rows):
        self.shape = (n_rows,)

    def __array_function__(self, *call):
        return NotImplemented


def test_blocks_are_counted_without_numpy(client):
    blocks = [da.from_delayed(dask.delayed(NoHostCopy)(n), (np.nan,), meta=y[:0]) for n in (3, 4)]
    model = DaskGBMRegressor(**SMALL).fit(X, y)
    for call in (model.fit, model.score):
        with pytest.raises(ValueError, match="X has 3000 rows, but y has 7"):
            call(*chunked(700, X), da.concatenate(blocks))


def test_a_block_that_cannot_be_counted_is_an_error(client):
    rowless = da.from_delayed(dask.delayed(object)(), (np.nan,), meta=y[:0])
    model = DaskGBMRegressor(**SMALL).fit(X, y)
    for call in (model.fit, model.score, lambda X, y: model.predict(X, base_margin=y)):
        with pytest.raises(TypeError, match="has no len"):
            call(*chunked(700, X), rowless)


def test_a_filtered_frame_from_parquet(client, tmp_path):
    in_frames(7).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    frame, rows = frame[frame["a"] > 0], FRAME[FRAME["a"] > 0]
    model = DaskGBMRegressor(**SMALL).fit(frame[FEATURES], frame["y"])
    assert fingerprint(model) == fingerprint(local_twin(model, rows[FEATURES], rows["y"]))
    assert model.feature_names_in_.tolist() == FEATURES


def test_scores_and_margins_when_dask_joins_the_files_of_a_few_columns(client, tmp_path):
    in_frames(8).to_parquet(tmp_path)
    frame, local = dd.read_parquet(tmp_path), gpugbm.GBMRegressor(**SMALL).fit(X[:, :2], y)
    assert frame["y"].optimize().npartitions < frame.npartitions
    model = DaskGBMRegressor(**SMALL).fit(frame[["a", "b"]], frame["y"])
    assert model.score(frame[["a", "b"]], frame["y"]) == pytest.approx(local.score(X[:, :2], y))
    for margin in (frame["y"], y):
        lazy = model.predict(frame[["a", "b"]], base_margin=margin)
        assert np.array_equal(lazy.compute(), local.predict(X[:, :2], base_margin=y))


def test_a_filtered_frame_with_strings_dates_and_a_partition_left_empty(client, tmp_path):
    place = np.arange(len(y))
    rows = FRAME.assign(
        town=np.where(place % 11, np.char.add("Tromsø ", (place // 200).astype(str)), None),
        day=pd.Timestamp("2026-01-01", tz="Europe/Oslo") + pd.to_timedelta(place % 90, "D"),
        label=LABELS,
        kept=(FRAME["a"] > -0.5) & (place >= 500),
    )
    dd.from_pandas(rows, npartitions=6).to_parquet(tmp_path / "in")
    frame, columns = dd.read_parquet(tmp_path / "in"), ["b", "town", "c", "day"]
    frame, rows = frame[frame["kept"]], rows[rows["kept"]]
    model = DaskGBMClassifier(**SMALL).fit(frame[columns], frame["label"])
    local = local_twin(model, rows[columns], rows["label"])
    assert fingerprint(model) == fingerprint(local)
    assert model.feature_importances_.all()
    frame.assign(guess=model.predict(frame)).to_parquet(tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out")["guess"].tolist() == local.predict(rows).tolist()
    assert model.score(frame, frame["label"]) == local.score(rows, rows["label"])


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_array"])
def test_sparse_blocks_train_evaluate_and_predict_as_dense_ones(client, form):
    rare = np.random.default_rng(2).poisson(0.02, (len(y), 50))
    dense, target = np.column_stack([X, rare]), y + 5 * rare[:, 0]
    lazy, lazy_target = chunked((900, 0, 1100, 1000), dense, target)
    lazy = lazy.map_blocks(getattr(scipy.sparse, form))
    model = DaskGBMRegressor(**SMALL).fit(lazy, lazy_target, eval_set=[(lazy, lazy_target)])
    local = local_twin(model, dense, target, eval_set=[(dense, target)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)
    assert np.array_equal(model.predict(lazy).compute(), local.predict(dense))
    assert model.score(lazy, lazy_target) == pytest.approx(local.score(dense, target))


def test_sorted_rows_with_gaps_in_some_partitions_only(client):
    rising = np.arange(10_000.0)
    rows, labels = np.column_stack([rising, rising[::-1]]), rising >= 5000
    rows[:5000:1000, 0] = np.nan
    model = DaskGBMClassifier(**SMALL).fit(*chunked(1250, rows, labels))
    assert fingerprint(model) == fingerprint(local_twin(model, rows, labels))
    assert model.score(rows, labels) == 1


def test_totals_that_differ_are_both_named(client):
    frame = in_frames(4)
    n_kept = (FRAME["a"] > 0).sum()
    with pytest.raises(ValueError, match=f"X has {n_kept} rows, but y has 3000"):
        DaskGBMRegressor(**SMALL).fit(frame[frame["a"] > 0][FEATURES], frame["y"])
    with pytest.raises(ValueError, match="'validation_0': X has 3000 rows, but y has 2999"):
        DaskGBMRegressor(**SMALL).fit(*chunked(500, X, y), eval_set=[chunked(500, X, y[1:])])


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_a_random_graph_is_computed_once_for_X_and_y(client, kind):
    def draw(block):
        return np.random.default_rng().integers(0, 2, (300, 1)).repeat(2, axis=1).astype(float)

    if kind == "array":
        both = da.zeros((900, 2), chunks=(300, 2)).map_blocks(draw)
        data = both[:, :1], both[:, 1]
    else:
        both = dd.from_map(lambda i: pd.DataFrame(draw(i), columns=["x", "y"]), range(3))
        data = both[["x"]], both["y"]
    model = DaskGBMRegressor(n_estimators=1, learning_rate=1, reg_lambda=0).fit(*data)
    assert model.booster_.predict(np.array([[0.0], [1.0]])) == pytest.approx([0, 1], abs=1e-4)


def test_partitions_of_a_single_class(client):
    order = np.argsort(LABELS, kind="stable")
    lengths = tuple(np.unique(LABELS, return_counts=True)[1].tolist())
    model = DaskGBMClassifier(**SMALL).fit(*chunked(lengths, X[order], LABELS[order]))
    assert fingerprint(model) == fingerprint(local_twin(model, X, LABELS))
    assert model.classes_.tolist() == ["high", "low", "middle"]


def test_fewer_rows_than_workers(client):
    model = DaskGBMRegressor(**SMALL).fit(*chunked(1, X[:2], y[:2]))
    assert fingerprint(model) == fingerprint(local_twin(model, X[:2], y[:2]))
    assert "only 2 of 3 workers" in model.report_.notes[0]


def test_data_on_one_worker_is_spread(client, expected):
    data = client.persist(chunked(500, X, y, WEIGHT), workers=min(client.nthreads()))
    wait(data)
    model = DaskGBMRegressor(**SMALL).fit(*data)
    assert fingerprint(model) == expected
    assert {worker.address for worker in model.report_.workers} == set(client.nthreads())
    assert {worker.device for worker in model.report_.workers} == {"cpu (1 thread)"}
    assert model.report_.transport == "host"
    assert np.array_equal(data[1].compute(), y)


def test_eval_sets_margins_sampling_and_a_custom_objective(client):
    model = DaskGBMRegressor(
        **SMALL, subsample=0.8, objective=lambda y, raw: (raw - y, np.ones_like(y))
    )
    model.set_params(eval_metric="mean_absolute_error")
    held = [X[:500], y[:500], WEIGHT[:500]]
    lazy, whole = chunked(500, *held), EvalSet(X, y, base_margin=y / 2)
    model.fit(
        *chunked(700, X, y),
        base_margin=chunked(1100, y / 2)[0],
        eval_set=[EvalSet(*lazy[:2], sample_weight=lazy[2], base_margin=lazy[1] / 2), whole],
    )
    eval_set = [EvalSet(*held[:2], sample_weight=held[2], base_margin=held[1] / 2), whole]
    local = local_twin(model, X, y, base_margin=y / 2, eval_set=eval_set)
    assert fingerprint(model) == fingerprint(local)
    assert model.evals_result_ == local.evals_result_


def test_queries_may_straddle_partitions(client):
    relevance, qid = np.digitize(y, [0, 1]), np.arange(len(y)) // 23
    model = DaskGBMRanker(**SMALL).fit(*chunked(700, X, relevance), qid=chunked(450, qid)[0])
    assert fingerprint(model) == fingerprint(local_twin(model, X, relevance, qid=qid))
    score = model.score(*chunked(700, X, relevance), qid=chunked(450, qid)[0])
    assert score == model.to_local().score(X, relevance, qid=qid)


def test_a_grid_search_runs_its_fits_in_turn(client):
    grid = {"max_depth": [1, 4]}
    with joblib.parallel_config(backend="threading"):
        search = GridSearchCV(DaskGBMRegressor(**SMALL), grid, cv=2, n_jobs=2, error_score="raise")
        search.fit(*chunked(500, X, y))
    local = GridSearchCV(gpugbm.GBMRegressor(**SMALL), grid, cv=2).fit(X, y)
    assert search.best_score_ == pytest.approx(local.best_score_)
    assert fingerprint(search.best_estimator_) == fingerprint(local.best_estimator_)


METHODS = ["predict", "predict_proba", "decision_function", "apply", "predict_contributions"]


@pytest.fixture(scope="module")
def classifier(cluster):
    with Client(cluster) as client:
        model = DaskGBMClassifier(**SMALL, client=client)
        return pickle.loads(pickle.dumps(model.fit(in_frames(3)[FEATURES], *chunked(900, LABELS))))


@pytest.mark.parametrize("method", METHODS)
def test_lazy_predictions_equal_local_ones_with_no_cluster(classifier, method):
    assert classifier.client is None
    expected = getattr(classifier.to_local(), method)(X)
    lazy = getattr(classifier, method)(da.from_array(X, ((900, 0, 2100), 4)))
    assert (lazy.shape, lazy.chunks[0]) == (expected.shape, (900, 0, 2100))
    assert lazy.dtype == expected.dtype
    assert np.array_equal(lazy.compute(), expected)

    frame = in_frames(4)
    lazy = getattr(classifier, method)(frame[FEATURES[::-1]])
    assert np.array_equal(lazy.compute(), expected)
    if expected.ndim < 3:
        assert lazy.divisions == frame.divisions
        assert lazy.compute().index.equals(FRAME.index)


NAMED = FRAME[["a", "b"]].rename(columns={"b": "bias"})
DAYS = pd.Series(pd.to_datetime(np.where(y > 0, "2026-01-01", "2026-01-02")), FRAME.index)


@pytest.mark.parametrize(
    ("task", "rows", "target", "method", "columns"),
    [
        ("Classifier", NAMED, LABELS, "predict", ["prediction"]),
        ("Classifier", NAMED, DAYS, "predict", ["prediction"]),
        ("Classifier", NAMED, DAYS.dt.tz_localize("UTC"), "predict", ["prediction"]),
        ("Classifier", NAMED, DAYS.dt.date, "predict", ["prediction"]),
        ("Classifier", NAMED, LABELS, "predict_proba", ["high", "low", "middle"]),
        ("Classifier", NAMED, (y > 0) * 7, "predict_proba", ["0", "7"]),
        ("Classifier", NAMED, LABELS, "decision_function", ["high", "low", "middle"]),
        ("Classifier", NAMED, y > 0, "decision_function", ["prediction"]),
        ("Regressor", NAMED, np.c_[y, -y], "predict", ["output_0", "output_1"]),
        ("Regressor", NAMED, y, "apply", ["tree_0", "tree_1"]),
        ("Regressor", NAMED, y, "predict_contributions", ["a", "bias", "bias_"]),
        ("Regressor", X[:, :2], y, "predict_contributions", ["x0", "x1", "bias"]),
    ],
)
def test_predictions_are_named_and_go_to_parquet(task, rows, target, method, columns, tmp_path):
    local = getattr(gpugbm, f"GBM{task}")(n_estimators=2, device="cpu").fit(rows, target)
    model = getattr(gpugbm, f"DaskGBM{task}")(device="cpu")
    model.booster_ = local.booster_
    lazy = getattr(model, method)(dd.from_pandas(NAMED, npartitions=2))
    (lazy.to_frame() if lazy.ndim == 1 else lazy).to_parquet(tmp_path)
    written = pd.read_parquet(tmp_path)
    assert written.columns.tolist() == columns
    assert np.array_equal(written.squeeze(), getattr(local, method)(rows))


def test_predictions_join_a_frame_of_unknown_divisions(classifier):
    frame = in_frames(4).reset_index(drop=True)
    joined = frame.assign(label=classifier.predict(frame[FEATURES])).compute()
    assert joined["label"].tolist() == classifier.predict(X).tolist()


@pytest.mark.parametrize("holder", ["memory", "values", "column", "another frame"])
def test_predictions_with_a_margin_join_a_frame_whose_index_repeats(holder, tmp_path):
    in_frames(4).to_parquet(tmp_path, write_index=False)
    frame, columns = dd.read_parquet(tmp_path), ["a", "b"]
    margin = {
        "memory": y,
        "values": frame["y"].values,
        "column": frame["y"],
        "another frame": in_frames(4)["y"].clear_divisions(),
    }[holder]
    local = gpugbm.GBMClassifier(**SMALL).fit(FRAME[columns], y > 0)
    model = DaskGBMClassifier(device="cpu")
    model.booster_ = local.booster_
    for method in set(METHODS) - {"apply"}:
        lazy = getattr(model, method)(frame[columns], base_margin=margin)
        expected = getattr(local, method)(FRAME[columns], base_margin=y)
        if lazy.ndim == 2:
            lazy, expected = lazy[lazy.columns[0]], expected[:, 0]
        joined = frame.assign(p=lazy)
        for query in (joined, joined[["y", "p"]]):  # fewer columns make Dask join files
            assert np.array_equal(query.compute()[["y", "p"]], np.c_[y, expected])


def test_a_margin_follows_a_filtered_frame_and_must_have_its_rows(classifier):
    frame, margin = in_frames(4), np.c_[y, -y, y * y]
    kept = frame[frame.index.to_series() >= 3 * 800]  # empties the first partition
    lazy = classifier.decision_function(kept, base_margin=margin[800:])
    expected = classifier.decision_function(X[800:], base_margin=margin[800:])
    assert np.array_equal(lazy.compute(), expected)
    assert np.array_equal(lazy.partitions[3].compute(), expected[-750:])
    for wrong in (margin, frame[["a", "b", "c"]].values):
        with pytest.raises(ValueError, match="X has 2200 rows, but base_margin has 3000"):
            classifier.predict(kept, base_margin=wrong).compute()


def test_the_model_is_in_the_graph_once(classifier):
    def graph_bytes(rows):
        return len(cloudpickle.dumps(dict(classifier.predict(*chunked(rows, X)).dask)))

    model_bytes = len(pickle.dumps(classifier.booster_))
    assert graph_bytes(300) - graph_bytes(3000) < model_bytes


def test_margins_are_aligned_at_predict(client):
    model = DaskGBMRegressor(**SMALL).fit(*chunked(1000, X, y))
    expected = model.to_local().predict(X, base_margin=y)
    frame = in_frames(4)
    for features, margin in [
        (chunked(700, X)[0], chunked(450, y)[0]),
        (forget_lengths(*chunked(700, X)), y),
        (frame[FEATURES], frame["y"]),
        (frame[FEATURES], chunked(450, y)[0]),
    ]:
        lazy = model.predict(features, base_margin=margin)
        assert np.array_equal(lazy.compute(), expected)
    assert lazy.divisions == frame.divisions


def test_wrong_columns_fail_before_anything_is_computed(classifier):
    with pytest.raises(ValueError, match="5"):
        classifier.predict(*chunked(700, X[:, :5]))
    with pytest.raises(ValueError, match="'f'"):
        classifier.predict(in_frames(2)[FEATURES[:5]])


def test_warnings_that_need_no_rows_are_given_at_the_call(client):
    rows = FRAME.assign(day=DAYS.dt.tz_localize("Europe/Oslo"))[["a", "day"]]
    model = DaskGBMRegressor(**SMALL).fit(rows, y, base_margin=y / 2)
    zoned, naive = (dd.from_pandas(each, 2) for each in (rows, rows.assign(day=DAYS)))
    for call, text in [
        (lambda: model.predict(zoned), "trained with a base_margin"),
        (lambda: model.score(zoned, y), "trained with a base_margin"),
        (lambda: model.predict(naive, base_margin=y), "without a time zone"),
        (lambda: model.score(naive, y, base_margin=y), "without a time zone"),
        (lambda: model.apply(naive), "without a time zone"),
    ]:
        with pytest.warns(UserWarning, match=text) as warned:
            call()
        assert [each.filename for each in warned if each.category is UserWarning] == [__file__]


def test_a_lazy_score_passes_on_the_workers_warnings_and_repeats_none():
    rows, labels = pd.DataFrame({"shop": ["a", "b"] * 200}), np.arange(400) % 2
    model = DaskGBMRegressor(**SMALL)
    model.booster_ = model.to_local().fit(rows, labels, base_margin=labels / 2).booster_
    with dask.config.set(scheduler="synchronous"), pytest.warns(UserWarning) as warned:
        model.score(dd.from_pandas(rows + "!", npartitions=2), labels)
    margin, unseen = (str(each.message) for each in warned if each.category is UserWarning)
    assert "trained with a base_margin" in margin and "did not see" in unseen


def test_scores_equal_local_ones(client, classifier):
    lazy = [in_frames(4)[FEATURES], *chunked(700, LABELS, WEIGHT)]
    assert classifier.score(*lazy) == pytest.approx(classifier.to_local().score(X, LABELS, WEIGHT))
    model = DaskGBMRegressor(**SMALL).fit(*chunked(1000, X, y + 1e9))
    lazy = chunked((0, 1, 2999), X, y + 1e9, WEIGHT)
    assert model.score(*lazy) == pytest.approx(model.to_local().score(X, y + 1e9, WEIGHT))


@pytest.mark.parametrize(
    ("task", "target"),
    [
        ("Classifier", pd.Series(y > 0, dtype=object)),
        ("Classifier", pd.Series(pd.cut(y, [-99, 0, 99]))),
        ("Classifier", DAYS.dt.tz_localize("Europe/Oslo")),
        ("Regressor", np.where(WEIGHT > 0, y, np.nan)),
    ],
)
def test_targets_that_train_can_be_scored_lazily(task, target):
    local = getattr(gpugbm, f"GBM{task}")(n_estimators=2, device="cpu").fit(X, target, WEIGHT)
    model = getattr(gpugbm, f"DaskGBM{task}")(device="cpu")
    model.booster_ = local.booster_
    score = model.score(*chunked(700, X), target, WEIGHT)
    assert score == pytest.approx(local.score(X, target, WEIGHT))


def test_a_lazy_score_refuses_rows_in_another_order(classifier):
    labels = pd.Series(LABELS, FRAME.index).sort_values()
    with pytest.raises(ValueError, match="index of y"):
        classifier.score(in_frames(1), labels)


@pytest.mark.parametrize("name", ["GBMRegressor", "GBMClassifier", "GBMRanker"])
def test_signatures_match_the_local_ones(name):
    local, lazy = getattr(gpugbm, name), getattr(gpugbm, f"Dask{name}")
    added = {"client": None, "timeout": 60.0, "on_worker_loss": "resume", "workers": None}
    assert lazy().get_params() == local().get_params() | added
    for method in {"fit", "score", *METHODS} & set(dir(local)):
        assert inspect.signature(getattr(lazy, method)) == inspect.signature(getattr(local, method))
    assert type(lazy(max_bin=7).to_local()) is local
    assert lazy(max_bin=7).to_local().get_params() == local(max_bin=7).get_params()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["array", "frame"])
def test_a_local_estimator_gathers_no_dask_collection(kind):
    rows, column = chunked(700, X, y) if kind == "array" else (in_frames(2), in_frames(2)["y"])
    model = gpugbm.GBMRegressor(**SMALL).fit(X, y)
    for call in [
        lambda: model.fit(rows, y),
        lambda: model.fit(column, y),
        lambda: model.fit(X, column),
        lambda: model.fit(X, y, column),
        lambda: model.fit(X, y, eval_set=[(rows, y)]),
        lambda: model.fit(X, y, eval_set=[(X, column)]),
        lambda: model.predict(rows),
        lambda: model.predict(X, base_margin=column),
        lambda: model.booster_.apply(rows),
        lambda: model.score(X, column),
        lambda: model.score(X, y, column),
    ]:
        with pytest.raises(TypeError, match=r"is lazy\. Use a Dask estimator"):
            call()


def test_lazy_data_that_is_no_table_gets_a_remedy(client, classifier):
    for wrong, remedy in [
        (in_frames(2)["a"], "to_frame"),
        (chunked(700, y)[0], r"X\[:, None\]"),
        (in_frames(2).to_delayed(), "Delayed objects.*from_delayed"),
        (client.scatter([X[:9], X[9:]]), "Future objects.*from_delayed"),
    ]:
        for call in (DaskGBMRegressor().fit, classifier.score, lambda X, _: classifier.predict(X)):
            with pytest.raises((TypeError, ValueError), match=remedy):
                call(wrong, y)
    with pytest.raises(TypeError, match="from_delayed"):
        DaskGBMRegressor().fit(X, in_frames(2)["y"].to_delayed())


def test_a_score_needs_y(classifier):
    for model, rows in [(classifier, *chunked(700, X)), (classifier.to_local(), X)]:
        with pytest.raises(ValueError, match="score requires y"):
            model.score(rows, None)


def test_clones_share_the_client(client):
    assert clone(DaskGBMRegressor(client=client)).client is client


def test_without_a_client_the_error_says_how_to_start_one():
    with pytest.raises(ValueError, match=r"Client\(\)"):
        DaskGBMRegressor().fit(*chunked(700, X, y))


@pytest.mark.parametrize("bad", [{"timeout": 0}, {"on_worker_loss": "retry"}])
def test_bad_parameters_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        DaskGBMRegressor(**bad).fit(*chunked(700, X, y))


@pytest.mark.parametrize(
    "options",
    [{"protocol": "inproc://", "host": None}, {"protocol": "tls://", "security": True}],
    ids=["inproc", "tls"],
)
def test_other_protocols(expected, options):
    with (
        local_cluster(3, processes=False, threads_per_worker=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        model = DaskGBMRegressor(**SMALL, client=client).fit(*chunked(500, X, y, WEIGHT))
    assert fingerprint(model) == expected
    assert [worker.address.split("//")[0] + "//" for worker in model.report_.workers] == [
        options["protocol"]
    ] * 3
    assert model.report_.workers[0].device == "cpu (2 threads)"
