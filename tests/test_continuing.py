"""Warm starts on new rows, checkpoints of changed functions, and fits of very many rounds."""

import tracemalloc
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from gpugbm import Booster, GBMRegressor, Metric
from gpugbm.data import categories
from gpugbm.job import Progress, RoundResult
from gpugbm.model.blocks import _BLOCK_WALKS
from gpugbm_kernels.cpu import CpuDevice

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

rng = np.random.default_rng(0)
EFFECTS = {"a": 100, "b": 1, "d": -2, "e": -100, "f": 3, None: 8}


def shops(*names):
    frame = pd.DataFrame({"shop": rng.choice(names, 600), "x": rng.normal(size=600)})
    return frame, np.array([EFFECTS.get(name, 8) for name in frame.shop]) + frame.x


def test_a_warm_start_learns_new_categories_which_earlier_trees_take_as_missing(device):
    old, new = shops("b", "d", "f", None), shops("a", "b", "e", None)
    model = GBMRegressor(n_estimators=8, learning_rate=0.5, max_depth=3, warm_start=True)
    earlier = model.set_params(device=device.kind).fit(*old).booster_
    twin = clone(model).set_params(device="cpu").fit(*old).set_params(n_estimators=18).fit(*new)
    model.set_params(n_estimators=18).fit(*new)
    assert model.booster_.fingerprint == twin.booster_.fingerprint
    probe = pd.DataFrame({"shop": list(EFFECTS), "x": 0.0})
    assert model.predict(probe)[[0, 3]] == pytest.approx([100, -100], abs=2)
    for method in "predict", "predict_contributions":
        found = getattr(model, method)(probe, iteration_range=(0, 8))
        np.testing.assert_array_equal(found, getattr(earlier, method)(probe))


@pytest.mark.parametrize(
    "values", [["up", "down"], pd.to_datetime(["2024-01-01", "2025-01-01"]), [1.0, 2.0]]
)
def test_a_warm_start_learns_a_column_that_was_empty(values):
    frame = pd.DataFrame({"x": rng.normal(size=200), "late": None})
    model = GBMRegressor(n_estimators=1, learning_rate=1, warm_start=True).fit(frame, frame.x)
    frame["late"] = list(values) * 100
    target = frame.x + np.tile([50, -50], 100)
    assert model.set_params(n_estimators=4).fit(frame, target).score(frame, target) > 0.99


def test_new_categories_take_only_the_room_that_is_left(monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 3)
    chosen = categories.choose_categories({"a": 5, "b": 9, "c": 7, "y": 1}, kept=("y", "z"))
    assert chosen == ("b", "y", "z")


X = rng.normal(size=(900, 3))
y = X[:, 0] + rng.normal(size=900)
FIRST, SECOND, VALID = ((X[start::3], y[start::3]) for start in range(3))


@pytest.mark.filterwarnings("ignore:Early stopping kept only")
@pytest.mark.parametrize("patience", [None, 50])
def test_a_model_that_stopped_early_goes_on_from_its_best_round(patience):
    model = GBMRegressor(learning_rate=0.3, early_stopping_rounds=30, warm_start=True)
    n_best = model.fit(*FIRST, eval_set=[VALID]).best_iteration_ + 1
    assert model.booster_.n_rounds == n_best + 30
    expected = GBMRegressor(n_estimators=n_best, learning_rate=0.3, warm_start=True).fit(*FIRST)
    for one in model, expected:
        one.set_params(n_estimators=n_best + 5, early_stopping_rounds=patience)
        one.fit(*SECOND, eval_set=[VALID])
    assert model.booster_.fingerprint == expected.booster_.fingerprint
    assert len(model.evals_result_["validation_0"]["rmse"]) == n_best + 5


def test_a_warm_start_whose_rounds_all_hurt_says_so():
    model = GBMRegressor(early_stopping_rounds=3, warm_start=True).fit(*FIRST, eval_set=[VALID])
    with pytest.warns(UserWarning, match="only the first round of this fit"):
        model.fit(SECOND[0], -SECOND[1], eval_set=[VALID])


def test_on_the_same_rows_a_stalled_model_goes_on_under_its_new_parameters():
    model = GBMRegressor(learning_rate=0.9, early_stopping_rounds=5, warm_start=True, max_depth=1)
    before = model.fit(*FIRST, eval_set=[VALID]).booster_
    assert model.fit(*FIRST, eval_set=[VALID]).booster_.fingerprint == before.fingerprint
    after = model.set_params(learning_rate=0.05).fit(*FIRST, eval_set=[VALID]).booster_
    assert after.fingerprint != before.fingerprint


class Settings:
    """What a checkpoint's name does not cover."""

    cost = reach = 1


def costly(y, raw):
    weight = 1.0 + Settings.cost * ((raw < y) & (abs(raw) >= Settings.reach))
    return weight * (raw - y), weight


def scaled_error(y, predicted):
    return Settings.cost * abs(y - predicted).mean()


@pytest.mark.parametrize("reach", [0, 1])  # the second shows only in later rounds
@pytest.mark.parametrize(
    "params", [{"objective": costly}, {"eval_metric": ["mae", Metric(scaled_error)]}]
)
def test_a_checkpoint_is_of_the_functions_as_they_are_now(
    device, params, reach, tmp_path, monkeypatch
):
    def fit(cost, folder):
        monkeypatch.setattr(Settings, "cost", cost)
        model = GBMRegressor(n_estimators=7, learning_rate=0.3, max_depth=2, **params)
        model.set_params(checkpoint_dir=folder, device=device.kind if folder else "cpu")
        return model.fit(*FIRST, eval_set=[VALID])

    monkeypatch.setattr(Settings, "reach", reach)
    for cost, resumes in (1, False), (20, False), (1, True), (20, True):
        is_passed_over = (cost, resumes) == (20, False)
        with pytest.warns(UserWarning, match="starts afresh") if is_passed_over else nullcontext():
            model = fit(cost, tmp_path)
        expected = fit(cost, None)
        assert model.booster_.fingerprint == expected.booster_.fingerprint
        assert model.evals_result_ == expected.evals_result_
        assert any(note.startswith("resumed after 7") for note in model.report_.notes) == resumes
    assert len(list(tmp_path.iterdir())) == 2


def test_an_interrupted_fits_checkpoint_loads_as_a_booster(tmp_path):
    def interrupt(event):
        if event.round == 4:
            raise KeyboardInterrupt

    with pytest.raises(IsADirectoryError, match="0 checkpoints"):
        Booster.load(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        GBMRegressor(checkpoint_dir=tmp_path, callbacks=[interrupt]).fit(X, y)
    (path,) = tmp_path.iterdir()
    expected = GBMRegressor(n_estimators=4).fit(X, y).booster_.fingerprint
    assert Booster.load(path).fingerprint == Booster.load(tmp_path).fingerprint == expected
    GBMRegressor(checkpoint_dir=tmp_path, n_estimators=1).fit(X, y)
    with pytest.raises(IsADirectoryError, match=r"2 checkpoints\. Name one"):
        Booster.load(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="checksum"):
        Booster.load(path)


def test_a_late_round_copies_nothing_of_the_earlier_ones():
    booster = GBMRegressor(n_estimators=1).fit(X, y).booster_
    progress, round_ = (
        Progress(booster._model, 0.1),
        RoundResult(0, booster._model.trees, {"a": {"b": 0.5}}, 0),
    )
    for _ in range(20_000):
        progress.add(round_)
    tracemalloc.start()
    peaks = []
    for _ in range(3):  # a list may grow in one of them
        tracemalloc.clear_traces()
        progress.add(round_)
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert min(peaks) < 10_000  # a copy takes 160,000 bytes
    assert len(progress.model.trees) == len(progress.history["a"]["b"]) + 1 == 20_004


def test_ctrl_c_waits_for_one_short_block_of_shap_values(monkeypatch):
    booster, blocks = GBMRegressor(n_estimators=10).fit(X, y).booster_, []

    def interrupted(device, nodes, paths, stack_shape, rows, pair_slots, shap_values):
        blocks.append(len(rows))
        raise KeyboardInterrupt

    monkeypatch.setattr(CpuDevice, "add_shap_values", interrupted)
    with pytest.raises(KeyboardInterrupt):
        booster.predict_contributions(np.zeros((300_000, 3)), device="cpu", n_jobs=1)
    (n_rows,) = blocks
    assert n_rows * len(booster.trees_to_dataframe()) <= _BLOCK_WALKS["cpu"]
