"""A law: an ordered column gives the trees of its positions as numbers, and is read by label."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone

import gpugbm
from gpugbm import Dataset, GBMClassifier, GBMRegressor, GBMSearchCV
from gpugbm.data import orders
from gpugbm.data.adapters import open_adapter
from gpugbm.data.partition import Partition
from gpugbm.data.schema import ColumnInfo
from gpugbm.data.scratch import ScratchFile
from gpugbm.data.stored import store
from tests import real_data, standins
from tests.training import deal, fit_on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*integers as categories")

SIZES = ["XS", "S", "M", "L", "XL", "XXL"]  # No row is an L.
TINY = {"n_estimators": 4, "max_depth": 3, "learning_rate": 0.5, "device": "cpu"}
IN_ORDER = TINY | {"categorical_features": "keep_order"}
RISING = TINY | {"monotone_constraints": {"size": 1}}

rng = np.random.default_rng(0)
codes = rng.choice([-1, 0, 1, 2, 4, 5], 600)
X = pd.DataFrame(
    {
        "size": pd.Categorical.from_codes(codes, SIZES, ordered=True),
        "town": pd.Categorical(rng.choice(list("abc"), 600)),
        "x": rng.normal(size=600).round(1),
    }
)
y = np.array([0, 3, 2, 0, 6, 5, 9])[codes] + 2 * (X.town == "b").to_numpy() + X.x.to_numpy()


def sized(values, order=SIZES, frame=X):
    return frame.assign(size=pd.Categorical(values, order, ordered=True))


def as_numbers(frame):
    return frame.assign(size=frame["size"].cat.codes.replace(-1, np.nan))


def probe(*sizes):
    return pd.DataFrame({"size": list(sizes), "town": "a", "x": 0.0})


def nodes(model):
    return model.booster_.trees_to_dataframe().drop(columns="categories")


def fingerprint(model):
    return model.booster_.fingerprint


@pytest.fixture(scope="module")
def model():
    return GBMRegressor(**IN_ORDER).fit(X, y)


@pytest.mark.parametrize(
    "params",
    [
        IN_ORDER,
        RISING,
        RISING | {"categorical_features": None},
        RISING | {"categorical_features": ["size"], "monotone_constraints": [-1, 0, 0]},
        IN_ORDER | {"max_bin": 3, "validation_fraction": 0.2, "early_stopping_rounds": 2},
    ],
)
def test_the_trees_are_those_of_the_positions(params):
    arguments = {"sample_weight": np.arange(600) % 4, "base_margin": X.x / 2}
    ordered = GBMRegressor(**params).fit(X, y, **arguments)
    twin = GBMRegressor(**params | {"categorical_features": "auto"})
    twin.fit(as_numbers(X), y, **arguments)
    assert ordered.booster_.columns[0] == ColumnInfo("size", "text", tuple(SIZES), True)
    assert (nodes(ordered).feature == "size").any() and nodes(ordered).equals(nodes(twin))
    np.testing.assert_array_equal(
        ordered.predict_contributions(X, base_margin=y),
        twin.predict_contributions(as_numbers(X), base_margin=y),
    )


@pytest.mark.parametrize("params", [{}, {"monotone_constraints": {"size": 0, "x": 1}}])
def test_the_order_is_ignored_unless_it_is_asked_for(params):
    plain = GBMRegressor(**TINY | params).fit(X.astype({"size": "str"}), y)
    assert fingerprint(GBMRegressor(**TINY | params).fit(X, y)) == fingerprint(plain)


def test_released_meanings_are_kept():
    named = GBMRegressor(**IN_ORDER).fit(X.assign(keep_order=codes), y).booster_
    assert named.columns[3].categories and not any(column.ordered for column in named.columns)
    # An unlisted column of numbers is read by value, whatever order its dtype gives.
    falling = sized(codes + 1, range(6, -1, -1))
    by_value = GBMRegressor(**RISING, categorical_features=None)
    assert fingerprint(by_value.fit(falling, y)) == fingerprint(
        clone(by_value).fit(X.assign(size=codes + 1), y)
    )


def test_a_constraint_holds_over_all_categories_even_unused_ones(model):
    assert (np.diff(model.predict(probe(*SIZES))) < 0).any()
    steps = np.diff(GBMRegressor(**RISING).fit(X, y).predict(probe(*SIZES)))
    assert steps.min() >= 0 and steps.sum() > 3


def test_a_constraint_needs_an_order():
    with pytest.raises(ValueError, match=r"'town', whose categories have no order.*ordered=True"):
        GBMRegressor(monotone_constraints={"town": 1}).fit(X, y)


def as_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def in_chunks(frame):
    """Each chunk's dictionary has only some of the categories."""
    is_small = frame["size"].cat.codes.between(0, 1)
    assert is_small.is_monotonic_decreasing
    parts = [(frame[is_small], SIZES[:3]), (frame[~is_small], SIZES[2:])]
    return pa.concat_tables(
        as_arrow(sized(part["size"].astype(object), order, part)) for part, order in parts
    )


CONTAINERS = {
    "Arrow": as_arrow,
    "Arrow in chunks": in_chunks,
    "Arrow in pandas": lambda frame: as_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": lambda frame: pl.from_pandas(frame.astype({"size": "str"})).cast(
        {"size": pl.Enum(SIZES)}
    ),
}


@pytest.mark.parametrize("name", ["pandas", *CONTAINERS])
def test_any_container_gives_one_model_also_from_a_scratch_file(model, name, tmp_path):
    rows = np.argsort(~np.isin(codes, [0, 1]), kind="stable")
    held = CONTAINERS.get(name, pd.DataFrame)(X.iloc[rows])
    stored = store(held, open_adapter(held), ScratchFile(tmp_path))
    for features in held, stored:
        found = fit_on_ranks([[Partition(features, y[rows])]], **without_device(IN_ORDER))
        assert found.fingerprint == fingerprint(model)
    np.testing.assert_array_equal(model.predict(held), model.predict(X)[rows])


def without_device(params):
    return {name: value for name, value in params.items() if name != "device"}


@pytest.mark.parametrize(
    ("order", "kind"),
    [
        ([50, 40, 2**60 + 1, 0.5, -3, np.inf], "number"),
        (pd.to_datetime([5, 3, 4, 0, 1, 2], unit="D"), "datetime"),
        (pd.interval_range(8, 14), "text"),
    ],
)
def test_categories_of_any_kind_have_an_order(model, order, kind):
    order = pd.Index(order, object) if kind == "number" else order
    frame = X.assign(size=pd.Categorical.from_codes(codes, order, ordered=True))
    found = pickle.loads(pickle.dumps(GBMRegressor(**IN_ORDER).fit(frame, y)))
    assert found.booster_.columns[0].kind == kind and nodes(found).equals(nodes(model))
    np.testing.assert_array_equal(found.predict(frame), model.predict(X))


def test_prediction_goes_by_label(model):
    expected = model.predict(X)
    text = X.astype({"size": "str"})
    for frame in text, sized(text["size"], SIZES[::-1]), X.astype(object).to_numpy():
        np.testing.assert_array_equal(model.predict(frame), expected)
        np.testing.assert_array_equal(model.predict(frame[:9]), expected[:9])
    rows = [[size, "a", 0.0] for size in ("huge", None, "XS", "XXL")]
    for few in rows, probe("huge", None, "XS", "XXL"), pl.DataFrame(rows, list(X), orient="row"):
        unseen, missing, *known = model.predict(few)
        assert unseen == missing and len({missing, *known}) == 3
    with pytest.warns(UserWarning, match="'size' are categories that training did not see"):
        model.predict(X.assign(size="huge"))


def test_numbers_in_an_array_are_labels_and_not_positions():
    frame = pd.DataFrame({"grade": pd.Categorical(np.arange(90) % 3, [2, 0, 1], ordered=True)})
    fitted = GBMRegressor(**IN_ORDER).fit(frame, np.arange(90) % 3)
    for n_rows in 3, 90:
        found = fitted.predict(frame.to_numpy(float)[:n_rows])
        np.testing.assert_array_equal(found, fitted.predict(frame)[:n_rows])


@pytest.mark.gpu
def test_a_gpu_and_cudf_give_the_same():
    frame = standins.import_rapids()[0].from_pandas(X)
    expected = GBMRegressor(**RISING).fit(X, y)
    found = GBMRegressor(**RISING | {"device": "cuda"}).fit(frame, y)
    assert fingerprint(found) == fingerprint(expected)
    np.testing.assert_array_equal(found.predict(frame).get(), expected.predict(X))


def test_the_order_is_part_of_the_fingerprint_and_of_a_checkpoints_name(tmp_path):
    renamed = X.assign(size=X["size"].cat.rename_categories(SIZES[::-1]))
    first, second = (
        GBMRegressor(**IN_ORDER, checkpoint_dir=tmp_path).fit(frame, y) for frame in (X, renamed)
    )
    assert nodes(first).equals(nodes(second)) and fingerprint(first) != fingerprint(second)
    assert second.report_.notes == ()
    again = clone(first).fit(X, y)
    assert again.report_.notes[0].startswith("resumed") and fingerprint(again) == fingerprint(first)


def fit_partitions(*orders):
    """A partition for each order, with the rows of its categories. None is plain text."""
    parts = []
    for index, order in enumerate(orders):
        rows = X["size"].isin(order or SIZES).to_numpy()
        frame = X[rows].astype({"size": "str"})
        frame = sized(frame["size"], order, frame) if order else frame
        parts.append([Partition(frame, y[rows], index=index)])
    return fit_on_ranks(parts, **without_device(IN_ORDER))


def test_any_partitioning_gives_one_model(model):
    parts = deal({"X": X, "y": y}, [1, 250, 0, 349], 3)
    assert fit_on_ranks(parts, **without_device(IN_ORDER)).fingerprint == fingerprint(model)


def test_partitions_may_each_list_a_part_of_the_order():
    booster = fit_partitions(SIZES[2:], ["XS", "S", "XL"], ["S", "M"])
    assert booster.columns[0].categories == tuple(SIZES)


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([["S", "M"], ["M", "S"]], "'size': The orders disagree.*partition 1 has 'M' < 'S'"),
        ([["XS", "XL"], ["M", "XL"]], "'size': No dtype says whether 'M' or 'XS' comes first"),
        ([SIZES, None], "'size' holds text as ordered categories in partition 0 but text in"),
    ],
)
def test_partitions_without_one_order_are_refused(orders, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_partitions(*orders)


def test_too_long_an_order_is_refused(monkeypatch):
    monkeypatch.setattr(orders, "MAX_CATEGORIES", 5)
    with pytest.raises(ValueError, match="'size': 6 ordered categories are more than"):
        GBMRegressor(**IN_ORDER).fit(X, y)


def continuing(model, n_rounds=8, **params):
    return clone(model).set_params(warm_start=model.booster_, n_estimators=n_rounds, **params)


def test_a_warm_start_keeps_the_order_whatever_the_dtype_and_the_parameters(model):
    whole = clone(model).set_params(n_estimators=8).fit(X, y)
    for frame in X, X.astype({"size": "str"}):
        found = continuing(model, categorical_features="auto").fit(frame, y)
        assert fingerprint(found) == fingerprint(whole)


def test_a_warm_start_puts_new_categories_in_their_place():
    earlier = GBMRegressor(**RISING).fit(X, y)
    longer = ["XXS", "XS", "S", "S+", "M", "L", "XL", "XXL", "3XL"]
    values = rng.choice(longer, 600)
    later = continuing(earlier).fit(sized(values, longer), 3 * pd.Index(longer).get_indexer(values))
    assert later.booster_.columns[0].categories == tuple(longer)
    np.testing.assert_array_equal(later.booster_[:4].predict(X), earlier.predict(X))
    np.testing.assert_array_equal(
        later.booster_[:4].predict(probe("XXS", "S+", "3XL")),
        earlier.predict(probe("XS", "S", "XXL")),
    )
    assert np.diff(later.predict(probe(*longer))).min() > 0


def test_a_warm_start_learns_the_order_of_a_column_that_was_empty():
    earlier = GBMRegressor(**RISING).fit(X.assign(size=None), y)
    assert continuing(earlier).fit(X, y).booster_.columns[0].ordered


def test_a_warm_start_says_when_it_cannot_follow_an_order(model):
    with pytest.raises(ValueError, match=r"disagree.*the earlier model has"):
        continuing(model).fit(sized(X["size"].astype(object), SIZES[::-1]), y)
    with pytest.warns(UserWarning, match=r"'size' has values that count as missing.*: 'huge'"):
        continuing(model).fit(X.assign(size=X["size"].astype("str").fillna("huge")), y)
    as_sets = GBMRegressor(**TINY).fit(X, y)
    with pytest.warns(UserWarning, match="'size' is split without regard to its order"):
        continuing(as_sets, categorical_features="keep_order").fit(X, y)


def test_a_dataset_chooses_how_its_columns_are_split(model):
    in_order, as_sets = Dataset(X, y, categorical_features="keep_order"), Dataset(X, y)
    for params in TINY, IN_ORDER, RISING, RISING | {"categorical_features": ["town"]}:
        found = GBMRegressor(**params).fit(in_order)
        assert fingerprint(found) == fingerprint(GBMRegressor(**found.booster_.params).fit(X, y))
        assert found.booster_.columns[0].ordered
    for params, data, message in [
        (IN_ORDER, as_sets, "is 'keep_order', but the Dataset's is not"),
        (RISING, as_sets, "A Dataset also needs categorical_features='keep_order'"),
        ({"categorical_features": ["size"]}, in_order, "differs from the Dataset's .* 'size'"),
    ]:
        with pytest.raises(ValueError, match=message):
            GBMRegressor(**params).fit(data)


def test_cross_validation_and_a_search_follow_a_constraint():
    found, twin = (
        gpugbm.cv(GBMRegressor(**RISING), frame, y, folds=np.arange(600) % 2)
        for frame in (X, as_numbers(X))
    )
    np.testing.assert_array_equal(found.predictions, twin.predictions)
    grid = {"monotone_constraints": [None, {"size": 1}]}
    search = GBMSearchCV(GBMRegressor(**TINY), grid, folds=np.arange(600) % 2).fit(X, y)
    assert search.cv_results_["mean_test_score"][1] == -found.best_score


def test_the_table_of_nodes_lists_the_categories_below_a_threshold(model):
    splits = model.booster_.trees_to_dataframe().query("feature == 'size'")
    assert splits.threshold.nunique() > 2
    for threshold, categories in zip(splits.threshold, splits.categories, strict=True):
        assert categories == tuple(size for at, size in enumerate(SIZES) if at < threshold)


@pytest.mark.parametrize("order", [SIZES, [9, 3, 4, 0, 1, 2]])
def test_xgboost_routes_by_label_or_by_position(order):
    pytest.importorskip("xgboost")
    frame = X.assign(size=pd.Categorical.from_codes(codes, order, ordered=True))
    booster = GBMClassifier(**IN_ORDER).fit(frame, y > 4).booster_
    shuffled = frame.assign(size=frame["size"].cat.reorder_categories(order[::-1]))
    coded = as_numbers(frame).assign(town=frame.town.cat.codes).to_numpy()
    by_position = booster.to_xgboost(category_codes=True)
    assert json.loads(by_position.attr("categories"))["0"] == order
    for found in booster.to_xgboost().inplace_predict(shuffled), by_position.inplace_predict(coded):
        np.testing.assert_allclose(found, booster.predict(frame), atol=1e-6)


def test_better_diamonds_never_cost_less():
    (train, price), (test, test_price) = real_data.load("diamonds", 6000)
    grades = {
        "cut": ["Fair", "Good", "Very Good", "Premium", "Ideal"],
        "color": list("JIHGFED"),
        "clarity": ["I1", "SI2", "SI1", "VS2", "VS1", "VVS2", "VVS1", "IF"],
    }
    dtypes = {name: pd.CategoricalDtype(order, ordered=True) for name, order in grades.items()}
    rising = GBMRegressor(monotone_constraints=dict.fromkeys(grades, 1), device="cpu")
    rising.fit(train.astype(dtypes), price)
    for name, order in grades.items():
        prices = [rising.predict(test.assign(**{name: grade})) for grade in order]
        assert np.diff(prices, axis=0).min() >= 0 and (prices[-1] - prices[0]).mean() > 100
    assert rising.score(test, test_price) > 0.96
