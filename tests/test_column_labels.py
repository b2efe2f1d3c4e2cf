"""Integer labels, which can be mistaken for positions."""

import numpy as np
import pandas as pd
import pytest

from gpugbm import Booster, GBMRegressor
from gpugbm.data.column_keys import chosen_columns
from gpugbm.data.schema import Schema
from gpugbm.training.constraints import interaction_groups, monotone_directions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).integers(9, size=(300, 3))
y = X @ [10, -3, 1]


def fit(frame, **params):
    return GBMRegressor(n_estimators=5, device="cpu", **params).fit(frame, y)


@pytest.mark.parametrize(("trained", "given"), [([0, 1, 2], [1, 0, 2]), ([1, 0, 2], [0, 1, 2])])
@pytest.mark.parametrize("dtype", [int, float])
def test_integer_labels_are_matched_by_label(trained, given, dtype, tmp_path):
    frame = pd.DataFrame(X, columns=np.arange(3, dtype=dtype))
    model = fit(frame[trained])
    model.booster_.save(tmp_path / "model.json")
    expected = model.predict(X[:, trained])
    for booster in model.booster_, Booster.load(tmp_path / "model.json"):
        np.testing.assert_array_equal(booster.predict(frame[given]), expected)
        np.testing.assert_array_equal(booster.predict(frame[given].assign(more=1)), expected)
    model.fit(frame[trained], y, eval_set=[(frame[trained], y), (frame[given], y)])
    assert model.evals_result_["validation_0"] == model.evals_result_["validation_1"]
    longer = fit(frame[trained]).set_params(warm_start=True, n_estimators=7).fit(frame[given], y)
    whole = model.set_params(n_estimators=7).fit(frame[trained], y)
    assert longer.booster_.fingerprint == whole.booster_.fingerprint


@pytest.mark.parametrize(
    ("trained", "given"), [(None, [1, 0, 2]), ([0, 1, 2], [1, 2, 3]), ([1, 2, 3], [0, 1, 2])]
)
def test_labels_that_cannot_be_matched_go_by_position_with_a_warning(trained, given):
    model = fit(X if trained is None else pd.DataFrame(X, columns=trained))
    with pytest.warns(UserWarning, match="matched by position"):
        predicted = model.predict(pd.DataFrame(X, columns=given))
    np.testing.assert_array_equal(predicted, model.predict(X))


@pytest.mark.parametrize(
    ("trained", "given"),
    [(None, [1, 2, 3]), (None, [0, 1, 2]), ([0, 1, 2], list("abc")), (list("abc"), [0, 1, 2])],
)
def test_labels_that_suggest_no_other_order_go_by_position_in_silence(trained, given):
    model = fit(X if trained is None else pd.DataFrame(X, columns=trained))
    np.testing.assert_array_equal(model.predict(pd.DataFrame(X, columns=given)), model.predict(X))


@pytest.mark.parametrize(
    "params",
    [
        {"monotone_constraints": {1: 1}},
        {"categorical_features": [1]},
        {"interaction_constraints": [[0, 1]]},
    ],
)
def test_a_key_that_is_both_a_label_and_a_position_is_a_position_and_a_warning(params):
    with pytest.warns(UserWarning, match=f"{next(iter(params))} takes 1 as a position.*'1' or '2'"):
        model = fit(pd.DataFrame(X, columns=[1, 2, 3]), **params)
    assert model.booster_.fingerprint == fit(X, **params).booster_.fingerprint


NUMBERED, NAMED = Schema(3, ("1", "2", "3")), Schema(3, ("a", "b", "c"))


@pytest.mark.parametrize(
    ("constraints", "schema"),
    [
        ({"1": 1, "3": -1}, NUMBERED),
        ({1: 1, 3: -1}, NUMBERED),
        (pd.Series([-1, 0, 1], [3, 2, 1]), NUMBERED),
        (pd.Series({"c": -1, "a": 1}), NAMED),
        (pd.Series([1, 0, -1]), NAMED),
        (pd.Series([1, 0, -1], list("xyz")), Schema(3)),
        (pd.Series([-1, 0, 1], [2, 1, 0]), Schema(3)),
        ({0.5: 1, 2.5: -1}, Schema(3, ("0.5", "1.5", "2.5"))),
    ],
)
def test_directions_that_can_mean_one_thing_only(constraints, schema):
    notices = []
    assert monotone_directions(constraints, schema, notices).tolist() == [1, 0, -1]
    assert not notices


@pytest.mark.parametrize(
    "choice",
    [
        pd.Index([1]),
        pd.Series([False, False, True], [3, 2, 1]),
        {"1": True, "2": False},
        [True, False, False],
    ],
)
def test_labelled_containers_choose_columns_by_label(choice):
    notices = []
    assert chosen_columns(choice, NUMBERED, notices) == {0} and not notices


def test_an_index_groups_columns_by_label():
    assert interaction_groups([pd.Index([1, 2])], NUMBERED).ravel().tolist() == [1, 1, 0]


def test_a_series_of_unknown_labels_goes_by_position_with_a_warning():
    with pytest.warns(UserWarning, match="monotone_constraints is read by position"):
        fit(pd.DataFrame(X, columns=list("abc")), monotone_constraints=pd.Series(1, list("abz")))


def test_a_checkpoint_tells_two_series_apart_by_their_labels(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    for labels in "abc", "bac":
        directions = pd.Series([1, 0, 0], list(labels))
        model = fit(frame, monotone_constraints=directions, checkpoint_dir=tmp_path)
        assert (
            model.booster_.fingerprint
            == fit(frame, monotone_constraints={labels[0]: 1}).booster_.fingerprint
        )


def test_finding_many_names_compares_each_a_few_times():
    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    names = [f"x{column}" for column in range(2000)]
    schema = Schema(len(names), tuple(map(Name, names)))
    assert monotone_directions(dict.fromkeys(names, 1), schema).all()
    assert 0 < Name.comparisons <= 4 * len(names)
