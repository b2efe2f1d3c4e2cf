"""Wide data between ranks: each sums and searches only its share of the features."""

import numpy as np
import pytest

from bench.generators import Dense
from gpugbm.backend import select_device
from gpugbm.callbacks.monitor import Monitor
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training import column_shares
from gpugbm.training.column_shares import HistogramExchange
from gpugbm.training.train import train
from tests.cluster.threaded_ranks import count_sent
from tests.matrix import FEATURES, N_ROWS
from tests.test_same_bits import arguments, assert_same
from tests.training import deal, fit_on_ranks


@pytest.fixture
def plans(monkeypatch):
    """Makes all data count as wide, and lists the plans that ranks use."""
    for name in ("_LEAST_BINS", "_LEAST_SHARE_BINS", "_BINS_PER_PROPOSAL_WORD"):
        monkeypatch.setattr(column_shares, name, 0)
    used, begin = [], HistogramExchange.begin_tree

    def note(self, seed):
        used.append(self._plan)
        begin(self, seed)

    monkeypatch.setattr(HistogramExchange, "begin_tree", note)
    return used


def assert_gives_the_local_model(name, devices):
    data, params = arguments(name)
    sizes = [N_ROWS - 700 * (len(devices) - 1), *[700] * (len(devices) - 1)]
    assert_same(fit_on_ranks(deal(data, sizes, len(devices)), devices, **params), name)


@pytest.mark.parametrize("name", FEATURES)
def test_shares_give_the_local_model(plans, name):
    assert_gives_the_local_model(name, ["cpu"] * 3)
    assert 3 in {plan.n_shares for plan in plans}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["categories", "few of many columns", "rare values"])
def test_a_gpu_and_a_cpu_share_the_features(plans, name):
    assert_gives_the_local_model(name, ["cuda", "cpu"])
    assert 2 in {plan.n_shares for plan in plans}


def test_of_equal_features_in_different_shares_the_first_wins(plans):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.random(900), *[rng.integers(0, 20, 900)] * 8])
    data, params = {"X": X, "y": X[:, 1] % 3}, {"n_estimators": 2, "max_depth": 3}
    for categorical in ("auto", range(1, 9)):
        parts = deal(data, [300] * 3, 3)
        model = fit_on_ranks(parts, categorical_features=categorical, **params)._model
        assert {feature for tree in model.trees for feature in tree.feature} <= {-1, 0, 1}


def test_no_draw_exceeds_the_length_that_a_recording_fixes(plans):
    rng = np.random.default_rng(0)
    X = rng.integers(0, rng.choice([2, 5, 30, 200, 900], 40), (2000, 40))
    params = {"n_estimators": 1, "colsample_bytree": 0.3, "categorical_features": range(0, 40, 3)}
    fit_on_ranks(deal({"X": X, "y": X[:, 1]}, [500] * 4, 4), **params)
    for seed in range(300):
        assert max(map(len, plans[0].deal(seed)[1])) <= plans[0].max_length


@pytest.mark.parametrize(
    ("n_columns", "drawn", "budget"), [(500, 1.0, 0.85), (500, 0.2, 0.2), (28, 0.5, 0.85)]
)
def test_traffic_of_four_ranks(monkeypatch, n_columns, drawn, budget):
    """In bytes that a rank sends for a tree, over those of its whole histograms as int32."""
    X, y = Dense(n_columns, 0, seed=0).rows(0, 4000)
    parts, whole, original = deal({"X": X, "y": y}, [1000] * 4, 4), [], HistogramExchange.sum

    def note(self, histograms):
        whole.append(4 * histograms.size)
        original(self, histograms)

    def count(n_rounds):
        job = Job(Params(n_estimators=n_rounds, max_depth=5, colsample_bytree=drawn))

        def run(ours):
            with select_device("cpu", 1) as device:
                train(job, parts[ours.rank], [], device, ours, None if ours.rank else monitor)

        whole.clear()
        with Monitor(n_rounds) as monitor:
            return np.array([max(count_sent(4, run)), sum(whole) / 4])

    monkeypatch.setattr(HistogramExchange, "sum", note)
    sent, of_histograms = count(4) - count(1)
    print(f"{n_columns} columns, {drawn:.0%} drawn: {sent / of_histograms:.2f}")
    assert 0 < sent <= budget * of_histograms
