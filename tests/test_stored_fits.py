"""What an earlier release stored of a whole fit. Never replace a sample: add one beside it."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import max_error

import gpugbm
from gpugbm import GBMRegressor, Huber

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


@pytest.fixture(scope="module")
def stored():
    """Fitted estimators, each with its predictions. Among them they hold every pickled class."""
    return pickle.loads((SAMPLES / "version-1.estimators.pickle").read_bytes())


def test_pickled_estimators_predict_and_report_the_same(stored):
    names = {name for name in gpugbm.__all__ if "GBM" in name}
    assert {type(model).__name__ for model, _ in stored} == names
    for model, predictions in stored:
        assert model.predict(X).tolist() == predictions
        assert clone(model).get_params().keys() == type(model)().get_params().keys()
        assert "120" in repr(model.report_)
    assert stored[0][0].eval_metric.function is max_error
    assert "lost" in repr(stored[-1][0].report_)


def test_a_pickled_estimator_goes_on_by_a_warm_start(stored):
    model = pickle.loads(pickle.dumps(stored[0][0]))
    model.set_params(warm_start=True, n_estimators=4).fit(X, y, eval_set=[(X, y)])
    assert model.booster_.n_rounds == 4
    assert model.predict(X, iteration_range=(0, 2)).tolist() == stored[0][1]
