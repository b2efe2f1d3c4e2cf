"""What MLflow logs here, it loads and predicts with in a process that has no cluster."""

import os
import pickle
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import skops.io

import gpugbm
from gpugbm import DaskGBMClassifier, DaskGBMRegressor, GBMRegressor, GBMSearchCV, Quantile, Tweedie
from tests.forests import random_booster

SMALL = {"n_estimators": 4, "max_depth": 2, "device": "cpu"}
SERVER = """
import pickle, sys
import mlflow

with open(sys.argv[1], "rb") as file:
    X, plain, cases = pickle.load(file)
for uri, has_signature, expected in cases:
    rows = plain if has_signature else X
    assert (mlflow.pyfunc.load_model(uri).predict(rows) == expected).all(), uri
    assert (mlflow.sklearn.load_model(uri).predict(X) == expected).all(), uri

from distributed import Client
assert not Client._instances
print(len(cases))
"""


@pytest.mark.filterwarnings("ignore:Hint. Inferred schema contains integer")
def test_logged_models_predict_in_a_fresh_process(client, local_mlflow, tmp_path):
    import mlflow

    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "town": pd.Categorical(rng.choice(["Oslo", "Lima", None], 400)),
            "rooms": pd.array(rng.choice([1, 2, 3, None], 400), "Int64"),
            "sold": pd.to_datetime(rng.integers(10**9, size=400), unit="s"),
        }
    )
    y = (X["town"] == "Oslo") + X["rooms"].fillna(5).astype(float) + rng.random(400)
    plain = X.astype({"town": "str", "rooms": float})
    lazy_X, lazy_y = (dd.from_pandas(rows, npartitions=2) for rows in (X, y))
    labels = lazy_y.gt(4).map({True: "dear", False: "cheap"}, meta=(None, object))
    stopping = SMALL | {"early_stopping_rounds": 2, "objective": Tweedie(1.3)}
    on_cluster = DaskGBMRegressor(**stopping, client=client)
    on_cluster.fit(lazy_X, lazy_y, eval_set=[(lazy_X.partitions[0], lazy_y.partitions[0])])
    search = GBMSearchCV(DaskGBMClassifier(**SMALL, client=client), {"max_depth": [1, 2]}, folds=2)
    models = [
        GBMRegressor(**stopping).fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])]),
        on_cluster,
        search.fit(lazy_X, labels),
        gpugbm.cv(GBMRegressor(**SMALL, objective=Quantile([0.1, 0.9])), X, y, folds=2).estimator,
    ]

    cases = []
    for index, model in enumerate(models):
        expected, has_signature = model.predict(X), index % 2 == 0
        with mlflow.start_run():
            logged = mlflow.sklearn.log_model(
                model,
                name="model",
                signature=has_signature and mlflow.models.infer_signature(plain, expected),
                skops_trusted_types=skops.io.get_untrusted_types(data=skops.io.dumps(model)),
                pip_requirements=[],
            )
        cases.append((logged.model_uri, has_signature, expected))
    (tmp_path / "cases").write_bytes(pickle.dumps((X, plain, cases)))
    command = [sys.executable, "-c", SERVER, tmp_path / "cases"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, env=environment, text=True).split() == ["4"]


def test_skops_stores_a_booster_about_as_compactly_as_its_own_file(tmp_path):
    booster = random_booster(rounds=100, depth=6)
    booster.save(tmp_path / "model.json")
    stored = skops.io.dumps(booster)
    assert len(stored) < 1.1 * (tmp_path / "model.json").stat().st_size
    loaded = skops.io.loads(stored, trusted=["gpugbm.booster.Booster"])
    assert loaded.fingerprint == booster.fingerprint
