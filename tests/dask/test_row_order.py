"""Rows that are in another order than X's are refused on a cluster as they are locally."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from gpugbm import DaskGBMRanker, DaskGBMRegressor, EvalSet, GBMRegressor
from gpugbm.dask import row_order
from gpugbm.dask.row_order import check_order, summarise_rows
from gpugbm.data.per_row import check_same_order
from tests import standins
from tests.dask.clusters import SMALL, fingerprint, local_twin, make_rows

N_ROWS = 600
X, y = make_rows(N_ROWS, 3)
FEATURES = list("abc")
FRAME = pd.DataFrame(X, columns=FEATURES).assign(y=y, one=1.0, query=np.arange(N_ROWS) // 20)
SHUFFLED = FRAME.sample(frac=1, random_state=0)
REFUSAL = "The index of {} has the labels of X's index in another order"

NUMBERS = pd.RangeIndex(40)
TEXT = pd.Index([f"row {number}" for number in NUMBERS], dtype=object)
TIMES = pd.date_range("2026-03-28", periods=40, freq="h", tz="Europe/Oslo")
GAPS = pd.Index(np.where(NUMBERS % 7, NUMBERS, np.nan))
# The same labels as the two sides might hold them.
INDEXES = {
    "range": (NUMBERS, NUMBERS.astype("int32")),
    "negative": (NUMBERS - 20, (NUMBERS - 20).astype("int8")),
    "floats": (NUMBERS, NUMBERS.astype(float)),
    "fractions": (NUMBERS / 8, (NUMBERS / 8).astype("float32")),
    "objects": (NUMBERS, NUMBERS.astype(object)),
    "19 digits": (NUMBERS + 2**62, (NUMBERS + 2**62).astype("Int64")),
    "missing": (GAPS, GAPS),
    "repeated": (NUMBERS // 9, NUMBERS // 9),
    "text": (TEXT.astype("string[pyarrow]"), TEXT),
    "categories": (TEXT, pd.CategoricalIndex(TEXT)),
    "units": (TIMES.as_unit("ns"), TIMES.as_unit("s")),
    "zones": (TIMES, TIMES.tz_convert("UTC")),
    "nanoseconds": (pd.to_datetime(NUMBERS), pd.to_datetime(NUMBERS)),
    "durations": ((TIMES - TIMES[0]).as_unit("ms"), TIMES - TIMES[0]),
    "dates": (pd.Index(pd.date_range("2026", periods=40).date),) * 2,
    "periods": (pd.period_range("2026", periods=40, freq="M"),) * 2,
    "levels": (pd.MultiIndex.from_arrays([TEXT[NUMBERS % 5], NUMBERS // 5]),) * 2,
}


def refuses(check, *arguments):
    try:
        check(*arguments)
    except ValueError as error:
        assert REFUSAL.format("y") in str(error)
        return True
    return False


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_listed", [0, 1024])
@pytest.mark.parametrize("kind", INDEXES)
def test_blocks_cut_anywhere_give_the_local_verdict(kind, n_listed, monkeypatch):
    monkeypatch.setattr(row_order, "_MAX_LISTED_LABELS", n_listed)
    ours, theirs = INDEXES[kind]
    rng = np.random.default_rng(0)
    rows, shuffled = np.arange(40), rng.permutation(40)
    for left, right, expected in [
        (rows, rows, False),
        (shuffled, shuffled, False),
        (rows, shuffled, True),
        (rows, np.r_[39, 1:39, 0], True),
        (rows[:30], rows[10:], False),
        (rows[:20], 20 + rng.permutation(20), False),
    ]:
        sides = {"X": pd.Series(0, ours[left]), "y": pd.Series(0, theirs[right])}
        summaries = {}
        for name, side in sides.items():
            blocks = np.split(np.arange(len(side)), np.sort(rng.integers(0, len(side), 6)))
            summaries[name] = [
                summarise_rows(side.iloc[block], with_index=True) for block in blocks
            ]
        assert refuses(check_same_order, sides["X"], "y", sides["y"]) == expected
        assert refuses(check_order, summaries) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["range", "repeated", "text", "nanoseconds"])
def test_an_index_of_cudf_is_measured_as_that_of_pandas(kind):
    cudf, _ = standins.import_rapids()
    column = pd.Series(0, INDEXES[kind][1])
    assert summarise_rows(cudf.from_pandas(column), True) == summarise_rows(column, True)


def test_a_few_labels_need_not_be_equally_frequent():
    ours, theirs = pd.Series(0, list("aab")), pd.Series(0, list("bba"))
    assert refuses(check_same_order, ours, "y", theirs)
    assert refuses(
        check_order, {"X": [summarise_rows(ours, True)], "y": [summarise_rows(theirs, True)]}
    )


def lazy(frame, n_partitions=4, **options):
    return dd.from_pandas(frame, npartitions=n_partitions, **options)


def fitted(rows=FRAME):
    model = DaskGBMRegressor(**SMALL)
    model.booster_ = GBMRegressor(**SMALL).fit(rows[FEATURES], rows["y"]).booster_
    return model


@pytest.mark.parametrize(
    "sides",
    [
        lambda: (lazy(SHUFFLED), SHUFFLED),
        lambda: (SHUFFLED, lazy(SHUFFLED)),
        lambda: (lazy(SHUFFLED), lazy(SHUFFLED, 3, sort=False)),
        lambda: (lazy(FRAME), lazy(FRAME).partitions[[1, 0, 3, 2]]),
        lambda: (lazy(SHUFFLED.rename(str)), SHUFFLED.rename(str)),
    ],
    ids=["y in memory", "X in memory", "two frames", "partitions swapped", "text"],
)
def test_every_method_refuses_another_order(client, sides):
    rows, other = sides()
    model = fitted()
    with pytest.raises(ValueError, match=REFUSAL.format("y")):
        model.fit(rows[FEATURES], other["y"])
    with pytest.raises(ValueError, match=REFUSAL.format("y")):
        model.score(rows[FEATURES], other["y"])
    with pytest.raises(ValueError, match=REFUSAL.format("base_margin")):
        model.predict(rows[FEATURES], base_margin=other["y"])


@pytest.mark.parametrize("name", ["sample_weight", "base_margin", "qid"])
def test_every_argument_is_compared_in_eval_sets_too(client, name):
    rows = lazy(SHUFFLED)
    data = rows[FEATURES], rows["one"]
    right = {"sample_weight": rows["one"], "base_margin": rows["y"], "qid": rows["query"]}
    wrong = right | {name: SHUFFLED["query"]}
    with pytest.raises(ValueError, match=f"^{REFUSAL.format(name)}"):
        DaskGBMRanker(**SMALL).fit(*data, **wrong)
    with pytest.raises(ValueError, match=f"'validation_0': {REFUSAL.format(name)}"):
        DaskGBMRanker(**SMALL).fit(*data, **right, eval_set=[EvalSet(*data, **wrong)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_partitions_that_each_count_from_zero_are_paired_by_position(client, tmp_path):
    """The first has the labels of y's first rows in another order, but the whole has not."""
    lazy(FRAME).to_parquet(tmp_path, write_index=False)
    rows = dd.read_parquet(tmp_path).map_partitions(lambda part: part.sort_values("y"))
    gathered = rows.compute()
    target = gathered["y"].reset_index(drop=True)
    model = DaskGBMRegressor(**SMALL).fit(rows[FEATURES], target)
    local = local_twin(model, gathered[FEATURES], target)
    assert fingerprint(model) == fingerprint(local)
    assert model.score(rows, target) == pytest.approx(local.score(gathered, target))


def test_an_index_can_be_an_argument(client):
    rows = FRAME.set_index("query")
    queries = lazy(rows.iloc[::-1], 3, sort=False).index  # values, with no index of their own
    model = DaskGBMRanker(**SMALL).fit(lazy(rows)[FEATURES], y > 0, qid=queries)
    assert fingerprint(model) == fingerprint(local_twin(model, X, y > 0, qid=rows.index[::-1]))


def test_the_columns_of_one_frame_have_their_index_left_unread(monkeypatch):
    monkeypatch.setattr(row_order, "_hash_labels", None)
    rows = lazy(SHUFFLED, sort=False)
    rows = rows[rows["a"] > 0]
    with dask.config.set(scheduler="synchronous"):
        assert fitted().score(rows[FEATURES], 2 * rows["y"], rows["one"]) > 0
        with pytest.raises(TypeError, match="not callable"):
            fitted().score(rows[FEATURES], rows["y"].compute())


def test_a_column_that_is_reordered_within_its_partitions_is_refused():
    rows = lazy(FRAME)
    with pytest.raises(ValueError, match=REFUSAL.format("y")):
        fitted().score(rows[FEATURES], rows["y"].map_partitions(lambda part: part[::-1]))


def test_an_array_beside_a_frame_that_dask_sorted_gives_a_warning(client):
    rows, target = lazy(SHUFFLED)[FEATURES], SHUFFLED["y"].to_numpy()
    for call in [
        lambda: fitted().fit(rows, target),
        lambda: fitted().score(rows, da.from_array(target, 100) + 1),
        lambda: fitted().score(SHUFFLED[FEATURES].to_numpy(), lazy(SHUFFLED["y"])),
        lambda: fitted().predict(rows, base_margin=target.tolist()),
    ]:
        with pytest.warns(UserWarning, match="from_pandas sorted the rows.*sort=False"):
            call()


@pytest.mark.filterwarnings("error::UserWarning")
def test_rows_that_are_in_step_give_no_warning():
    rows, model = lazy(SHUFFLED), fitted()
    lookup = lazy(pd.DataFrame({"query": range(30)}, index=range(30, 0, -1)), 1)
    expected = model.score(FRAME[FEATURES], y)
    for features, target in [
        (lazy(SHUFFLED, sort=False), SHUFFLED["y"].to_numpy()),
        (lazy(FRAME), y),
        (lazy(FRAME).merge(lookup, on="query", how="left"), y),
        (rows, FRAME["y"]),
        (rows, rows["y"].values),
        (rows.to_dask_array(lengths=True)[:, :3], rows["y"]),
    ]:
        assert model.score(features, target) == pytest.approx(expected)
