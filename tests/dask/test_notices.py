"""The ranks' warnings and notes reach the caller once, and continued fits match local ones."""

from decimal import Decimal
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from gpugbm import DaskGBMClassifier, DaskGBMRegressor, Dataset
from tests.dask.clusters import SMALL, chunked, fingerprint, local_twin, make_rows

X, y = make_rows(1200, 4)


def only_warning(call, *arguments, **keywords):
    with pytest.warns(UserWarning) as caught:
        call(*arguments, **keywords)
    (warning,) = [warning for warning in caught if warning.filename == __file__]
    return str(warning.message)


def test_warnings_of_the_ranks_point_at_the_callers_line(client):
    model = DaskGBMRegressor(**SMALL)
    text = only_warning(model.fit, *chunked(400, X, y, np.full(len(y), 1 / len(y))))
    assert "min_child_weight" in text and text in model.report_.notes

    prices = pd.DataFrame({"price": [Decimal(cents) / 100 for cents in range(len(y))], "x": y})
    assert "numbers as text" in only_warning(model.fit, dd.from_pandas(prices, 3), y)

    model.set_params(early_stopping_rounds=2)
    text = only_warning(model.fit, *chunked(400, X, y), eval_set=[chunked(250, X, y)])
    assert "that is the training data" in text


def test_a_partitioned_parquet_column_gets_a_note(client, tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "year": 2021 + np.arange(len(y)) % 3, "y": y})
    frame.to_parquet(tmp_path, partition_cols=["year"])
    stored = dd.read_parquet(tmp_path)
    model = DaskGBMRegressor(**SMALL).fit(stored[["x", "year"]], stored.y)
    assert any("'year' holds numbers as categories" in note for note in model.report_.notes)
    model.fit(stored[["x", "year"]].astype({"year": int}), stored.y)
    assert not any("categories" in note for note in model.report_.notes)


def test_a_warm_start_learns_categories_that_one_partition_brings(client):
    old = pd.DataFrame({"shop": ["b", "d"] * 600, "x": X[:, 0]})
    new, target = (
        old.assign(shop=["b"] * 800 + ["a"] * 200 + ["e"] * 200),
        y + np.arange(1200) // 200,
    )
    model = DaskGBMRegressor(**SMALL, warm_start=True).fit(dd.from_pandas(old, 3), y)
    twin = local_twin(DaskGBMRegressor(**SMALL, warm_start=True), old, y)
    model.set_params(n_estimators=9).fit(dd.from_pandas(new, 3), target)
    assert fingerprint(model) == fingerprint(twin.set_params(n_estimators=9).fit(new, target))
    assert model.booster_._model.schema.categories[0] == ("a", "b", "d", "e")


def test_classes_with_margins_fit_and_score_as_locally(client):
    labels, margin = np.digitize(y, [0, 1.5]), np.nan_to_num(X[:, :3])
    features, target, start = chunked((500, 0, 700), X, labels, margin)
    model = DaskGBMClassifier(**SMALL).fit(features, target, base_margin=start)
    twin = local_twin(model, X, labels, base_margin=margin)
    assert fingerprint(model) == fingerprint(twin)
    expected = twin.score(X, labels, base_margin=margin)
    assert model.score(features, target, base_margin=start) == pytest.approx(expected)


def test_a_checkpoint_of_another_objective_is_left_alone(client, tmp_path):
    setting, folder = tmp_path / "cost", tmp_path / "checkpoints"

    def costly(y, raw):
        weight = 1.0 + int(setting.read_text()) * (raw < y)
        return weight * (raw - y), weight

    for cost, resumes in ("1", False), ("20", False), ("1", True):
        setting.write_text(cost)
        model = DaskGBMRegressor(**SMALL, objective=costly, checkpoint_dir=folder)
        model.fit(*chunked(400, X, y))
        assert any("resumed" in note for note in model.report_.notes) == resumes
        assert fingerprint(model) == fingerprint(
            local_twin(model.set_params(checkpoint_dir=None), X, y)
        )


def test_a_worker_that_cannot_use_its_gpu_says_so_before_the_first_round(client):
    def spoil_gpu(is_spoilt):
        from gpugbm import backend

        backend.real = getattr(backend, "real", backend.find_gpu_problem)
        problem = SimpleNamespace(has_gpu=True, reason="it is too old")
        backend.find_gpu_problem = (lambda: problem) if is_spoilt else backend.real

    last, data = [max(client.nthreads())], chunked(200, X, y)
    client.run(spoil_gpu, True, workers=last)
    try:
        model = DaskGBMRegressor(**SMALL | {"device": "auto"}, callbacks=[lambda event: 1 / 0])
        with pytest.warns(UserWarning, match="too old"), pytest.raises(ZeroDivisionError):
            model.fit(*data)
        assert "too old" in only_warning(lambda: Dataset(*data).close())
    finally:
        client.run(spoil_gpu, False, workers=last)
