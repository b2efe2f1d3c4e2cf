"""An objective that is added as docs/architecture.md says works everywhere that the others do."""

import numpy as np
import pytest
import xgboost

from gpugbm import Booster, Dataset, EvalSet, GBMRegressor
from gpugbm.objectives import Objective, links, registry
from gpugbm_kernels.intrinsics import inlined


class ExpectileLoss(Objective):
    """Squared error that counts four times as much if the prediction is too low."""

    name = "expectile"
    xgboost_objective = "reg:squarederror"

    def base_score(self, info, device, collective):
        return info.target_means(collective)

    @staticmethod
    @inlined
    def derivatives(setting, target, score):
        weight = 4.0 if score < target else 1.0
        return weight * (score - target), weight

    def loss(self, target, predicted, device):
        return device.xp.where(predicted < target, 4.0, 1.0) * abs(predicted - target) ** 2


def as_function(y, raw):
    weight = np.where(raw < y, 4.0, 1.0)
    return weight * (raw - y), weight


@pytest.fixture(autouse=True)
def registered():
    registry.OBJECTIVES.append(ExpectileLoss)
    yield
    registry.OBJECTIVES.remove(ExpectileLoss)


rng = np.random.default_rng(0)
X = rng.integers(0, 9, (300, 3)).astype(float)
y, weight = X[:, 0] + rng.normal(size=300), rng.integers(1, 4, 300)
SMALL = {"n_estimators": 4, "max_depth": 3}


def test_it_trains_and_is_its_own_metric(device):
    model = GBMRegressor(objective="expectile", device=device.kind, **SMALL)
    predicted = model.fit(X, y, weight, eval_set=[EvalSet(X, y, name="all")]).predict(X)

    start = np.full(len(y), np.average(y, weights=weight))
    twin = GBMRegressor(objective=as_function, device="cpu", **SMALL)
    twin.fit(X, y, weight, base_margin=start)
    np.testing.assert_allclose(predicted, twin.predict(X, base_margin=start), rtol=1e-6)
    loss = np.mean(np.where(predicted < y, 4, 1) * (predicted - y) ** 2)
    assert model.evals_result_["all"]["expectile"][-1] == pytest.approx(loss)


def test_it_takes_a_margin_and_is_saved_and_exported(tmp_path):
    model = GBMRegressor(objective="expectile", device="cpu", **SMALL)
    shifted = model.fit(X, y, base_margin=np.full(len(y), 100.0)).predict(
        X, base_margin=0 * y + 100
    )
    np.testing.assert_allclose(shifted, model.fit(X, y).predict(X), rtol=1e-4)

    model.booster_.save(tmp_path / "model.json")
    booster = Booster.load(tmp_path / "model.json")
    assert "objective='expectile'" in repr(booster)
    exported = booster.to_xgboost().predict(xgboost.DMatrix(X))
    np.testing.assert_allclose(exported, model.predict(X), rtol=1e-5)


def test_with_another_link_it_inherits_nothing_that_assumes_the_identity(monkeypatch):
    monkeypatch.setattr(ExpectileLoss, "link", links.LOG)
    with pytest.raises(NotImplementedError, match="ExpectileLoss has a link"):
        GBMRegressor(objective="expectile", device="cpu").fit(X, y, base_margin=0 * y)
    with pytest.raises(ValueError, match="not a metric for regression"):
        GBMRegressor(eval_metric="expectile", device="cpu").fit(X, y, eval_set=[(X, y)])


def test_its_loss_is_a_metric_for_other_objectives():
    model = GBMRegressor(eval_metric="expectile", device="cpu", **SMALL)
    assert len(model.fit(X, y, eval_set=[(X, y)]).evals_result_["validation_0"]["expectile"]) == 4


def test_a_margin_needs_a_column_for_each_of_its_outputs(monkeypatch):
    monkeypatch.setattr(ExpectileLoss, "count_outputs", lambda self, info: 2)
    model, message = GBMRegressor(objective="expectile", device="cpu"), "1 column.* 2 output"
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, base_margin=y)
    with pytest.raises(ValueError, match=message), Dataset(X, y, base_margin=y) as data:
        model.fit(data)
    with pytest.raises(ValueError, match=f"eval set 'validation_0'.*{message}"):
        model.fit(X, y, base_margin=X[:, :2], eval_set=[EvalSet(X, y, base_margin=y)])
