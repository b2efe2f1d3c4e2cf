"""Every row of the fingerprint matrix, on worker processes."""

import pytest

import gpugbm
from tests.dask.clusters import chunked
from tests.matrix import FEATURES, N_ROWS
from tests.training import fit

ESTIMATORS = {"regression": "Regressor", "classification": "Classifier", "ranking": "Ranker"}


def assert_matches_a_local_fit(name, **options):
    feature = FEATURES[name]
    data, params = feature.data(), feature.all_params()
    lazy = dict(zip(data, chunked((1, 700, 0, 900, N_ROWS - 1601), *data.values()), strict=True))
    model = getattr(gpugbm, f"DaskGBM{ESTIMATORS[feature.task]}")(**params, **options).fit(**lazy)
    assert model.booster_.fingerprint == fit(data, task=feature.task, **params).fingerprint
    return model


@pytest.mark.parametrize("name", FEATURES)
def test_three_workers(client, name):
    assert len(assert_matches_a_local_fit(name, device="cpu").report_.workers) == 3
