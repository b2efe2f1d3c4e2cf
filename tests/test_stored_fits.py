"""What an earlier release stored of a whole fit. Never replace a sample: add one beside it."""

import io
import json
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import max_error

import gpugbm
from gpugbm import Booster, GBMRegressor, Huber
from tests import released

SAMPLES = Path(__file__).parent / "samples"
row = np.arange(120)
X = pd.DataFrame({"size": row * 37 % 101 / 4, "town": np.array(["a", "b", None])[row % 3]})
y = X["size"] + 9 * (row % 3)


def fit_with_checkpoints(folder):
    model = GBMRegressor(objective=Huber(4), n_estimators=3, max_depth=2, checkpoint_dir=folder)
    return model.fit(X, y, row % 4, eval_set=[(X[:30], y[:30])])


def test_the_same_call_finds_its_checkpoint(tmp_path):
    shutil.copytree(SAMPLES / "version-1.checkpoints", tmp_path, dirs_exist_ok=True)
    (note,) = fit_with_checkpoints(tmp_path).report_.notes
    assert note.startswith("resumed after 3 rounds")


def cross_validate_with_checkpoints(folder):
    model = GBMRegressor(n_estimators=3, max_depth=2, checkpoint_dir=folder)
    return gpugbm.cv(model, X, y, folds=2, sample_weight=row % 4).estimator


def test_the_same_cross_validation_finds_its_checkpoint(tmp_path):
    shutil.copytree(SAMPLES / "version-1.fold-checkpoints", tmp_path, dirs_exist_ok=True)
    resumed = cross_validate_with_checkpoints(tmp_path)
    assert resumed.report_.notes[0].startswith("resumed after 3 rounds")
    assert resumed.predict(X).tolist() == Booster.load(tmp_path).predict(X).tolist()


@pytest.fixture(scope="module")
def stored():
    """Fitted estimators, each with its predictions. Among them they hold every pickled class."""
    return pickle.loads((SAMPLES / "version-1.estimators.pickle").read_bytes())


def test_pickled_estimators_predict_and_report_the_same(stored):
    names = {name for name in gpugbm.__all__ if "GBM" in name} - {"GBMSearchCV"}
    assert {type(model).__name__ for model, _ in stored} == names
    for model, predictions in stored:
        assert model.predict(X).tolist() == predictions
        assert clone(model).get_params().keys() == type(model)().get_params().keys()
        assert "120" in repr(model.report_)
    assert stored[0][0].eval_metric.function is max_error
    assert "lost" in repr(stored[-1][0].report_)


def test_a_pickled_search_and_cross_validation_open_whole():
    search, result, predictions = pickle.loads((SAMPLES / "version-1.tuning.pickle").read_bytes())
    assert search.predict(X).tolist() == result.estimator.predict(X).tolist() == predictions
    assert search.best_params_ == {"max_depth": 2, "n_estimators": 3}
    assert pd.DataFrame(search.cv_results_).param_max_depth.tolist() == [1, 2]
    assert result.scores["rmse"].shape == (3, 2) and result.best_score == -search.best_score_
    assert clone(search).get_params().keys() == type(search)(GBMRegressor()).get_params().keys()


def test_what_release_0_2_0_pickled_opens_whole():
    search, result, columns, predictions = pickle.loads((SAMPLES / "0.2.0.pickle").read_bytes())
    assert search.predict(X).tolist() == result.estimator.predict(X).tolist() == predictions
    assert search.cv_results_["pruned"].tolist() == [False, False]
    booster = result.estimator.booster_
    assert booster.columns == columns and columns[1].categories == ("a", "b")
    assert booster.params["objective"] == {"type": "Quantile", "alpha": [0.2, 0.8]}


def test_a_pickled_estimator_goes_on_by_a_warm_start(stored):
    model = pickle.loads(pickle.dumps(stored[0][0]))
    model.set_params(warm_start=True, n_estimators=4).fit(X, y, eval_set=[(X, y)])
    assert model.booster_.n_rounds == 4
    assert model.predict(X, iteration_range=(0, 2)).tolist() == stored[0][1]


RELEASE = SAMPLES / "0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text(encoding="utf-8"))


def assert_as_released(booster, name):
    assert booster.fingerprint == EXPECTED[name]["fingerprint"]
    with warnings.catch_warnings(action="ignore"):  # of the labels that are in another order
        found = released.predictions(booster, name, released.calls()[name][1])
    assert found == EXPECTED[name]["predictions"]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_model_file_predicts_the_same_also_when_saved_again(name, tmp_path):
    booster = Booster.load(RELEASE / "models" / f"{name}.json")
    assert_as_released(booster, name)
    booster.save(tmp_path / "again.json")
    assert_as_released(Booster.load(tmp_path / "again.json"), name)


def test_each_released_estimator_predicts_the_same_and_goes_on():
    estimators = pickle.loads((RELEASE / "estimators.pickle").read_bytes())
    assert len({type(model) for model in estimators.values()}) == 6
    for title, model in estimators.items():
        name = title.removesuffix(" on Dask")
        assert_as_released(model.booster_, name)
        local = model if name == title else model.to_local()
        local.set_params(warm_start=True, n_estimators=41, early_stopping_rounds=None)
        assert local.fit(**released.calls()[name][1]).booster_.n_rounds == 41


def test_released_pickles_of_events_errors_and_checks_load():
    found = pickle.loads((RELEASE / "others.pickle").read_bytes())
    assert (found["loss"].worker, found["loss"].rows, found["loss"].round) == ("tcp://a:1", 7, 2)
    assert (found["event"].round, found["event"].learning_rate) == (5, 0.5)
    assert_as_released(found["event"].booster, "plain")
    assert (found["error"].worker, str(found["error"])) == ("tcp://a:1", "lost it")
    assert_as_released(found["error"].booster, "plain")
    assert "no problems found" in str(found["check"])
    assert len(found["check"].workers) == 2
    assert (found["eval_set"].name, found["eval_set"].y) == ("valid", [1.0])


def test_pickled_estimators_name_the_classes_that_released_ones_did():
    """Users list these by module and name, as types that skops or MLflow may load."""

    def classes_in(content):
        named = set()

        class Listing(pickle.Unpickler):
            def find_class(self, module, name):
                named.add(f"{module}.{name}")
                return super().find_class(module, name)

        return Listing(io.BytesIO(content)).load(), {n for n in named if n.startswith("gpugbm")}

    for sample in (RELEASE / "estimators.pickle", SAMPLES / "version-1.estimators.pickle"):
        estimators, then = classes_in(sample.read_bytes())
        assert classes_in(pickle.dumps(estimators))[1] == then
    model, arguments = released.calls()["stopped-early"]
    assert classes_in(pickle.dumps(model.fit(**arguments)))[1] <= then


# The release rounded long ids, so that call now trains on other categories than it did then.
@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"long-ids"}))
def test_a_released_checkpoint_resumes_to_the_released_model(name, tmp_path):
    if name == "functions" and sys.version_info[:2] != (3, 11):
        pytest.skip("a function's bytecode is part of the checkpoint's name")
    shutil.copytree(RELEASE / "checkpoints" / name, tmp_path, dirs_exist_ok=True)
    model, arguments = released.calls()[name]
    model.set_params(checkpoint_dir=tmp_path).fit(**arguments)
    assert any(note.startswith("resumed after 3 rounds") for note in model.report_.notes)
    assert any("fitted no constant" in note for note in model.report_.notes) == (name == "margin")
    assert model.booster_.fingerprint == EXPECTED[name]["fingerprint"]
