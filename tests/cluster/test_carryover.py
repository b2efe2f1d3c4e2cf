"""A later attempt takes the cuts and the scores that ranks kept, and ends with the same bits."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import sparse

from gpugbm import EvalSet, GBMClassifier, GBMRegressor
from gpugbm.backend import select_device
from gpugbm.cluster.sockets import PeerUnreachable
from gpugbm.data.partition import Partition
from gpugbm.job import CallbackResult
from gpugbm.model import blocks
from gpugbm.report import join_summaries
from gpugbm.training import carryover, prepare
from gpugbm.training.train import train
from tests.cluster.threaded_ranks import on_ranks

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 3)) * (rng.random((400, 3)) < 0.6)
y = X[:, 0] * X[:, 1] + rng.normal(0, 0.1, len(X))
WEIGHT = rng.integers(3, size=len(X)).astype(float)
TINY = {"n_estimators": 6, "max_depth": 2, "max_bin": 16, "subsample": 0.8}


class Stop(Exception):
    pass


class Client:
    """Lets rank 0 get `n_ahead` rounds past `n_rounds`, which alone reach the monitor."""

    def __init__(self, monitor, n_rounds, n_ahead):
        self.begin, self.notify, self.monitor = monitor.begin, monitor.notify, monitor
        self.n_rounds, self.n_ahead = n_rounds, n_ahead

    def observe(self, result):
        if result.index == self.n_rounds + self.n_ahead:
            raise Stop
        return self.monitor.observe(result) if result.index < self.n_rounds else CallbackResult()


def split(whole):
    """Four partitions."""
    fields = {name: getattr(whole, name) for name in ("X", *whole.arguments)}
    return [
        Partition(**{name: one[100 * at :][:100] for name, one in fields.items()}, index=at)
        for at in range(4)
    ]


def in_attempts(model, attempts, *, n_ahead=0, has_room=True):
    """Each attempt gives its last round, and the partitions of each worker by its name."""
    kept = {name: carryover.Carryover(lambda n_bytes: has_room) for name in "abc"}

    def run(job, data, eval_data, monitor):
        def attempt(n_rounds, placed):
            def rank(collective):
                name = list(placed)[collective.rank]
                own, *evals = (
                    [split(one)[at] for at in placed[name]] for one in (data, *eval_data)
                )
                client = None if collective.rank else Client(monitor, n_rounds, n_ahead)
                with suppress(Stop, PeerUnreachable), select_device(model.device, 1) as device:
                    return train(job, own, evals, device, collective, client, kept[name])

            return dict(zip(placed, on_ranks(len(placed), rank), strict=True))

        *_, summaries = (attempt(*one) for one in attempts)
        return join_summaries(summaries, "host")

    model._train = run
    return model


@pytest.fixture
def work(monkeypatch):
    """Counts the sorts for cuts, and for how many rows a tree was applied outside its round."""
    counts, find_cuts, add_scores = {"cuts": 0, "rows": 0}, prepare.find_cuts, blocks.add_scores

    def counting_cuts(*arguments):
        counts["cuts"] += 1
        return find_cuts(*arguments)

    def counting_rows(trees, tables, scores, device):
        counts["rows"] += len(trees) * scores.shape[1]
        add_scores(trees, tables, scores, device)

    monkeypatch.setattr(prepare, "find_cuts", counting_cuts)
    monkeypatch.setattr(blocks, "add_scores", counting_rows)
    monkeypatch.setattr(carryover, "COPY_SECONDS", 0)
    monkeypatch.setattr(carryover, "_MIN_ROUNDS_PER_RANK", 1)
    return counts


JOIN = [(3, {"a": [0, 1, 2, 3]}), (9, {"b": [0, 2], "a": [1], "c": [3]})]
LOSS = [(3, {"a": [0, 3], "b": [1], "c": [2]}), (9, {"a": [0, 3], "b": [1, 2]})]


@pytest.mark.parametrize(
    ("attempts", "options", "n_rescored_rows"),
    [(JOIN, {}, 0), (JOIN, {"n_ahead": 1}, 400), (JOIN, {"has_room": False}, 400)],
)
def test_workers_that_join_are_sent_the_cuts_and_the_scores(
    work, attempts, options, n_rescored_rows
):
    model = in_attempts(GBMRegressor(**TINY, device="cpu"), attempts, **options).fit(X, y)
    assert work == {"cuts": 1, "rows": 3 * n_rescored_rows}
    local = GBMRegressor(**TINY, device="cpu").fit(X, y)
    assert model.booster_.fingerprint == local.booster_.fingerprint


def test_only_a_lost_workers_rows_are_scored_again(work, device):
    """The callback keeps the other ranks from running a round ahead."""
    model = GBMRegressor(**TINY, device=device.kind, callbacks=[lambda event: None])
    in_attempts(model, LOSS).fit(X, y)
    assert work == {"cuts": 3, "rows": 3 * 100}
    local = GBMRegressor(**TINY, device="cpu").fit(X, y)
    assert model.booster_.fingerprint == local.booster_.fingerprint


@pytest.mark.parametrize("attempts", [JOIN, LOSS, [JOIN[0], (4, LOSS[0][1]), LOSS[1]]])
@pytest.mark.parametrize("feature", ["sparse", "margin", "warm start", "validation"])
def test_other_features_give_the_local_model(work, attempts, feature):
    labels, features = (
        np.digitize(y, [-0.1, 0.1]),
        sparse.csr_array(X) if feature == "sparse" else X,
    )
    per_row = {"sample_weight": WEIGHT} | ({"base_margin": X} if feature == "margin" else {})
    more = (
        {"validation_fraction": 0.3, "early_stopping_rounds": 9} if feature == "validation" else {}
    )
    eval_set = None if more else [EvalSet(features, labels[::-1], **per_row)]
    models = [GBMClassifier(**TINY, **more, device="cpu") for _ in range(2)]
    if feature == "warm start":
        for model in models:
            model.set_params(n_estimators=2).fit(X * 1.1, labels)
            model.set_params(n_estimators=6, warm_start=True)
    in_attempts(models[0], attempts)
    ours, local = (model.fit(features, labels, **per_row, eval_set=eval_set) for model in models)
    assert ours.booster_.fingerprint == local.booster_.fingerprint
    assert repr(ours.evals_result_) == repr(local.evals_result_)
