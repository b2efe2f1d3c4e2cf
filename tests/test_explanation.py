"""`explain`, and shap's plots of what it returns."""

import pickle

import numpy as np
import pytest
import scipy.sparse

from gpugbm import GBMClassifier, GBMRegressor, GBMSearchCV, Quantile, explain

pd = pytest.importorskip("pandas")
shap = pytest.importorskip("shap")
pytest.importorskip("matplotlib").use("agg")
plt = pytest.importorskip("matplotlib.pyplot")

SMALL = {"n_estimators": 8, "max_depth": 5, "device": "cpu"}
SIZES = ["small", "medium", "large"]


def make_frame(n_rows=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 10, n_rows),
            "city": rng.choice(["Rome", "Oslo", "Bern"], n_rows),
            "size": pd.Categorical(rng.choice(SIZES, n_rows), SIZES, ordered=True),
            "year": pd.Categorical(rng.choice([2010, 2020], n_rows)),
            "fee ($)": rng.choice(["$5", "$_$", "free"], n_rows),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n_rows) * 3, "D"),
            "wait": pd.to_timedelta(np.arange(n_rows) % 7 * 90, "s"),
            "$ in^ $": rng.random(n_rows),
        }
    )
    target = frame["age"] / 10 + (frame["city"] == "Rome") * (1 + 2 * frame["size"].cat.codes)
    frame.iloc[1] = None
    return frame, target + frame.index / 100


X, y = make_frame()


@pytest.fixture(scope="module")
def regressor():
    return GBMRegressor(**SMALL).fit(X, y)


@pytest.fixture(scope="module")
def classifier():
    return GBMClassifier(**SMALL).fit(X, pd.qcut(y, 3, ["low", "mid", "top"]).astype(str))


def drawn(plot, *arguments, **options):
    """The plot's axes, after rendering, which is when Matplotlib parses text."""
    plt.close("all")
    plot(*arguments, show=False, **options)
    figure = plt.gcf()
    figure.canvas.draw()
    plt.close(figure)
    return figure.axes


def texts(labels):
    return [label.get_text() for label in labels]


def test_it_has_the_contributions_and_the_rows_own_labels(regressor):
    rows = X[:4].assign(city=["Rome", None, "Lima", "Bern"])
    rows["size"] = pd.Categorical(["large", None, "small", "large"], SIZES, ordered=True)
    found = explain(regressor, rows)
    contributions = regressor.predict_contributions(rows)
    np.testing.assert_array_equal(found.values, contributions[:, :-1])
    np.testing.assert_array_equal(found.base_values, contributions[:, -1])
    assert found.feature_names[:-1] == list(X)[:-1]
    assert found[:, "city"].display_data.tolist() == ["Rome", "(missing)", "Lima", "Bern"]
    assert found[:, "city"].data.tolist() == [1, 3, 2, 0]
    assert found[:, "size"].data.tolist() == [1, 2, 0, 1]
    np.testing.assert_array_equal(found.data[:, [0, 3]], rows[["age", "year"]].astype(float))
    times = pickle.loads(pickle.dumps(found.display_data))[1:3, 5:7]
    assert list(map(str, times.flat)) == ["(missing)", "(missing)", "2020-01-07", "0:03:00"]
    assert found.data[0, 5] == pytest.approx(2020, abs=0.01)


def test_other_containers_give_the_same(regressor):
    polars = pytest.importorskip("polars")
    expected = explain(regressor, X)
    of_polars = polars.from_pandas(X.astype({"year": float, "size": str}))
    for rows in (X.iloc[:, ::-1].assign(extra=1), of_polars.cast({"size": polars.Enum(SIZES)})):
        found = explain(regressor.booster_, rows)
        np.testing.assert_array_equal(found.values, expected.values)
        np.testing.assert_array_equal(found.data, expected.data)
        assert str(found.display_data.tolist()) == str(expected.display_data.tolist())


def test_rows_may_be_dicts(regressor):
    dicts = X[:3].astype(object).where(X.notna(), None).to_dict("records")
    for rows, expected in ((dicts, X[:3]), (dicts[0], X[:1])):
        found, expected = explain(regressor, rows), explain(regressor, expected)
        np.testing.assert_array_equal(found.values, expected.values)
        assert str(found.display_data.tolist()) == str(expected.display_data.tolist())


def test_matrices_margins_and_rounds(device):
    rows = np.random.default_rng(0).integers(0, 4, (60, 3)) * 10.0
    margin = rows[:, 0]
    model = GBMRegressor(categorical_features=[1], **SMALL)
    model.fit(rows, rows.sum(axis=1), base_margin=margin).set_params(device=device.kind)
    options = {"base_margin": margin, "iteration_range": (0, 2)}
    for given in (device.asarray(rows), scipy.sparse.csr_array(rows)):
        found = explain(model, given, **options)
        total = found.values.sum(axis=1) + found.base_values
        np.testing.assert_allclose(total, model.predict(rows, **options), atol=1e-12)
        np.testing.assert_array_equal(found.data, rows)
        assert found.feature_names == ["x0", "x1", "x2"] and found.display_data is None


@pytest.mark.parametrize("n_rows", [1, 3, X.shape[1], 20])  # shap tells axes by their lengths.
def test_outputs_are_last_and_named(classifier, regressor, n_rows):
    rows = X[:n_rows]
    found = explain(classifier, rows)
    assert found.shape == (n_rows, X.shape[1], 3) and found.output_names == ["low", "mid", "top"]
    top = found[:, :, "top"]
    total = top.values.sum(axis=1) + top.base_values
    np.testing.assert_allclose(total, classifier.decision_function(rows)[:, 2], atol=1e-12)
    for one in (top, explain(regressor, rows)):
        assert one[0].feature_names[:2] == ["age", "city"]
        np.testing.assert_array_equal(one[:, "city"].values, one.values[:, 1])


def test_targets_and_quantiles_name_the_outputs():
    targets = GBMRegressor(**SMALL).fit(X, pd.DataFrame({"cost": y, "time": -y}))
    assert explain(targets, X[:3]).output_names == ["cost", "time"]
    levels = GBMRegressor(objective=Quantile([0.1, 0.9]), **SMALL).fit(X, y)
    assert explain(levels.booster_, X[:3]).output_names == ["0.1", "0.9"]


def test_a_search_is_explained_by_its_best_model():
    search = GBMSearchCV(GBMRegressor(**SMALL), {"max_depth": [2]}, folds=2).fit(X, y)
    sums = search.predict_interactions(X[:5]).sum(axis=2)
    np.testing.assert_allclose(explain(search, X[:5]).values, sums[:, :-1], atol=1e-12)


def test_shaps_plots_show_the_labels(classifier):
    found = explain(classifier, X)[:, :, "top"]
    for plot in (shap.plots.beeswarm, shap.plots.bar):
        assert "fee ($)" in texts(drawn(plot, found)[0].get_yticklabels())
    for row, expected in ((1, "(missing) = city"), (2, "2020-01-07 = day")):
        assert expected in texts(drawn(shap.plots.waterfall, found[row])[0].get_yticklabels())
    row = int(np.flatnonzero(X["fee ($)"] == "$5")[0])
    assert r"\$5 = fee ($)" in texts(drawn(shap.plots.bar, found[row])[0].get_yticklabels())

    axes, bar, _ = drawn(shap.plots.scatter, found[:, "size"], color=found[:, "fee ($)"])
    ticks = sorted(zip(axes.get_xticks(), texts(axes.get_xticklabels()), strict=True))
    assert [label for _, label in ticks] == [*SIZES, "(missing)"]
    assert set(texts(bar.get_yticklabels())) == {r"\$5", r"\$_\$", "free", "(missing)"}
    assert len(drawn(shap.plots.scatter, found[:, "day"])[0].get_xticks()) < 15


def test_what_cannot_be_explained_is_named(regressor):
    frames = pytest.importorskip("dask.dataframe")
    with pytest.raises(TypeError, match="cannot be a Dask collection"):
        explain(regressor, frames.from_pandas(X))
    with pytest.raises(TypeError, match="a fitted gpugbm estimator"):
        explain(GBMRegressor(), X)


def test_long_ids_stay_apart():
    ids = pd.DataFrame({"shop": pd.Categorical(2**62 + np.arange(30) % 3)})
    found = explain(GBMRegressor(**SMALL).fit(ids, np.arange(30) % 3), ids[:3])
    assert found.data[:, 0].tolist() == [0, 1, 2]
    assert found.display_data[:, 0].tolist() == [str(2**62 + last) for last in range(3)]
