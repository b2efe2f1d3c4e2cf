import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
from scipy.sparse import csr_array

from gpugbm import Booster, GBMRegressor
from gpugbm.callbacks import checkpoints
from gpugbm.callbacks.checkpoints import Checkpoints, decode
from gpugbm.job import Progress
from gpugbm.params import Params

rng = np.random.default_rng(0)
X, X_valid = rng.normal(size=(2, 200, 3))
y, y_valid = (rows[:, 0] + rng.normal(size=200) for rows in (X, X_valid))
SAMPLE = Path(__file__).parent / "samples" / "version-1.checkpoint"


def trouble(event):
    """The environment says when, so that the call stays the same."""
    if str(event.round) == os.environ.get("INTERRUPT_AT"):
        raise KeyboardInterrupt
    if str(event.round) == os.environ.get("DIE_AT"):
        os._exit(9)


def decay(event):
    event.learning_rate *= 0.97


def custom_loss(y_true, raw):
    return raw - y_true, np.ones_like(raw)


def fit(folder, y=y, X_valid=X_valid, y_valid=y_valid, **settings):
    defaults = {"n_estimators": 40, "max_depth": 3, "subsample": 0.8, "callbacks": [trouble]}
    model = GBMRegressor(checkpoint_dir=folder, **defaults | settings)
    return model.fit(X, y, eval_set=[(X_valid, y_valid)])


def outcome(model):
    return model.booster_.__getstate__(), model.evals_result_


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"learning_rate": 0.5, "early_stopping_rounds": 9},
        {"callbacks": [trouble, decay]},
        {"callbacks": [trouble, lambda event: event.round == 20]},
        {"objective": custom_loss},
    ],
    ids=["plain", "early stopping", "schedule", "stopped", "custom"],
)
def test_an_interrupted_call_resumes_and_ends_the_same(tmp_path, monkeypatch, settings):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("INTERRUPT_AT", "8")
        fit(tmp_path, **settings)
    resumed, undisturbed = fit(tmp_path, **settings), fit(None, **settings)
    assert "resumed after 8 rounds" in str(resumed.report_)
    assert outcome(resumed) == outcome(undisturbed)
    again = fit(tmp_path, **settings, n_jobs=1)
    assert f"resumed after {undisturbed.booster_.n_rounds} rounds" in str(again.report_)
    assert outcome(again) == outcome(undisturbed)
    assert {path.suffix for path in tmp_path.iterdir()} == {".checkpoint"}


def test_a_fit_resumes_after_its_process_has_died(tmp_path):
    script = (
        "from tests.test_checkpoints import *\n"
        "checkpoints._MIN_SECONDS_BETWEEN_SAVES = checkpoints._WAIT_PER_SAVE_TIME = 0\n"
        "fit(sys.argv[1], objective=custom_loss)"
    )
    environment = os.environ | {"DIE_AT": "5", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.call([sys.executable, "-c", script, tmp_path], env=environment) == 9
    resumed = fit(tmp_path, objective=custom_loss)
    assert "resumed after 5 rounds" in str(resumed.report_)
    assert outcome(resumed) == outcome(fit(None, objective=custom_loss))


def test_calls_that_differ_do_not_collide(tmp_path):
    def schedule(rates):
        return lambda event: setattr(event, "learning_rate", rates[0])

    variants = [
        {},
        {"y": -y},
        {"y_valid": -y_valid},
        {"X_valid": -X_valid},
        {"X_valid": csr_array(2 * X_valid)},
        {"X_valid": csr_array(3 * X_valid)},
        {"reg_lambda": 2},
        {"eval_metric": "mae"},
        {"objective": custom_loss},
        {"objective": lambda y_true, raw: (raw - y_true, 2 * np.ones_like(raw))},
        {"callbacks": [schedule([0.2])]},
        {"callbacks": [schedule([0.3])]},
    ]
    for variant in variants:
        assert fit(tmp_path, n_estimators=3, **variant).report_.notes == ()
    assert len(list(tmp_path.iterdir())) == len(variants)


def test_a_checkpoint_serves_any_device(tmp_path, device):
    gaps = np.where(X_valid > 1, np.nan, X_valid).astype(np.float32)
    for held in (gaps, csr_array(gaps)):
        fit(tmp_path, X_valid=held, n_estimators=2, device="cpu", n_jobs=1)
        assert fit(tmp_path, X_valid=held, n_estimators=2, device=device.kind).report_.notes


def test_a_url_serves_as_the_folder(tmp_path):
    url = f"memory://{tmp_path.name}/nested"
    first, second = fit(url), fit(url)
    assert "resumed after 40 rounds" in str(second.report_)
    assert outcome(first) == outcome(second)
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[:-20], "checksum"),
        (
            lambda content: content.replace(b'"learning_rate":0.1', b'"learning_rate":0.2'),
            "checksum",
        ),
        (lambda content: b"\xff\xfe\0" + content, "damaged"),
        (lambda content: b"[1]\n", "damaged"),
        (lambda content: b'{"format": "other"}', "not a gpugbm checkpoint"),
        (lambda content: content.replace(b'"version": 1', b'"version": 2'), "newer gpugbm"),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_left_untouched(tmp_path, damage, complaint):
    fit(tmp_path, n_estimators=2)
    (path,) = tmp_path.iterdir()
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=f"{path.name}.*{complaint}"):
        fit(tmp_path, n_estimators=2)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [damaged]


def test_a_save_that_fails_warns_and_keeps_the_last_one(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("INTERRUPT_AT", "8")
        fit(tmp_path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.warns(UserWarning, match="No space left"):
        assert fit(tmp_path).booster_.n_rounds == 40
    assert [decode(path.read_bytes()).model.n_rounds for path in tmp_path.iterdir()] == [8]


def test_saves_take_under_a_percent_of_a_fit(tmp_path, monkeypatch):
    """On a clock where a round takes a second, and a save 20 ms for each round that it holds."""
    clock = {"now": 0.0, "saving": 0.0}

    def write(files, path, content):
        cost = 0.02 * len(json.loads(content.splitlines()[1])["booster"]["trees"])
        clock.update(now=clock["now"] + cost, saving=clock["saving"] + cost)

    model = fit(None, n_estimators=1).booster_._model
    tree = model.trees
    monkeypatch.setattr(checkpoints, "monotonic", lambda: clock["now"])
    monkeypatch.setattr("gpugbm.storage.write", write)
    saves, shares = Checkpoints(tmp_path, Params()), []
    for _ in range(1000):
        clock["now"] += 1
        model = model.with_more_trees(tree, None)
        if saves.is_due():
            shares.append(clock["saving"] / clock["now"])  # what the earlier saves took
            saves.save("digest", Progress(model, 0.1))
    assert len(shares) >= 4
    assert max(shares) < 0.01


def test_a_checkpoint_of_version_1_can_be_read():
    progress = decode(SAMPLE.read_bytes())
    assert (progress.learning_rate, progress.stopped) == (0.25, False)
    assert progress.history == {"valid": {"mae": [2.0, 1.0]}}
    assert progress.model.best_iteration == 1
    assert Booster(progress.model).predict(np.array([[0.0], [1.0]])).tolist() == [1.0, 7.0]


def test_a_folders_url_is_not_a_pattern(tmp_path):
    model = GBMRegressor(n_estimators=2, checkpoint_dir=f"memory://{tmp_path.name}/run[1]")
    model.fit(X, y)
    assert model.fit(X, y).report_.notes[0].startswith("resumed after 2 rounds")
