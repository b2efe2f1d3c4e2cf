"""What a round and a fit may cost the host of a GPU, in counts that the emulator takes."""

import gc

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from gpugbm import EvalSet, GBMClassifier, GBMRanker, GBMRegressor, Quantile
from gpugbm.training import prepare, upload

pytestmark = pytest.mark.gpu

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 4)).astype(np.float32)
y, WEIGHT = X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=len(X)), rng.lognormal(size=len(X))
# The first round compiles, the second records, and the third is the first like all later ones.
TINY = {"n_estimators": 3, "max_depth": 3, "max_bin": 16}


def count_the_last_round(model, target, **arguments):
    """The host's waits and its launches. The fit must also be the CPU's, metrics included."""
    profile, counted = pytest.importorskip("softgpu").profile(), []

    def watch(event):
        if event.round == model.n_estimators - 2:
            counted.append(profile.__enter__())
        elif counted:
            profile.__exit__(None, None, None)

    on_cpu = clone(model).set_params(device="cpu").fit(X, target, **arguments)
    model.set_params(device="cuda", callbacks=[watch]).fit(X, target, **arguments)
    assert model.booster_.fingerprint == on_cpu.booster_.fingerprint
    assert getattr(model, "evals_result_", None) == getattr(on_cpu, "evals_result_", None)
    host = counted[0].host
    print(host)
    return host["syncs"], host["launches"] + host["graph_launches"]


def test_a_round_with_eval_sets_takes_one_wait_and_four_launches():
    model = GBMClassifier(**TINY, subsample=0.8, eval_metric=["log_loss", "error_rate"])
    eval_set = [(X, y > 0), EvalSet(X[:99], y[:99] > 0, sample_weight=WEIGHT[:99])]
    waits, launches = count_the_last_round(model, y > 0, eval_set=eval_set)
    assert waits == 1 and launches <= 4


def test_a_class_adds_a_launch_but_no_wait():
    classes = np.digitize(y, [-1, 0, 1])
    model = GBMClassifier(**TINY, eval_metric=["log_loss", "accuracy"])
    waits, launches = count_the_last_round(model, classes, eval_set=[(X, classes)])
    assert waits == 1 and launches <= 2 + 4


def test_quantile_leaves_and_held_out_rows_add_no_wait():
    model = GBMRegressor(**TINY, objective=Quantile(0.8))
    model.set_params(validation_fraction=0.2, early_stopping_rounds=5)
    waits, launches = count_the_last_round(model, y, sample_weight=WEIGHT)
    assert waits == 1 and launches <= 4


def test_a_round_of_many_large_trees_is_read_in_parts(monkeypatch):
    monkeypatch.setattr("gpugbm.training.tree_grower._MOST_FETCHED_BYTES", 3000)  # over one tree's
    classes = np.digitize(y, [-1, 1])
    waits, _ = count_the_last_round(GBMClassifier(**TINY), classes, eval_set=[(X, classes)])
    assert waits == 2


@pytest.fixture(scope="module")
def wide():
    """More rows than the ring of pinned buffers holds, if those are small, and a partial tile."""
    return np.random.default_rng(1).normal(size=(10_001, 28)).astype(np.float32)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame], ids=["by row", "by column"])
def test_host_rows_cross_the_bus_once_and_are_binned_in_tiles(wide, container, monkeypatch):
    monkeypatch.setattr("gpugbm_kernels.cuda.transfers._BUFFER_BYTES", 1 << 16)
    rows = container(np.asfortranarray(wide)) if container is pd.DataFrame else wide
    model = GBMRegressor(n_estimators=1, max_depth=2, max_bin=16, device="cuda")
    with pytest.importorskip("softgpu").profile() as counted:
        found = model.fit(rows, wide[:, -1]).booster_.fingerprint
    assert found == model.set_params(device="cpu").fit(rows, wide[:, -1]).booster_.fingerprint
    assert wide.nbytes < counted.host["bytes_to_device"] <= 1.25 * wide.nbytes
    kernels = dict(counted.kernels)
    assert kernels["_bin_block"]["sectors"] <= 25 * len(wide)
    assert kernels["_write_sort_keys"]["sectors"] <= 14 * len(wide)


def test_the_copy_gives_way_if_the_bins_need_its_room(monkeypatch):
    binned, bin_rows = [], upload.bin_rows

    def short_of_memory(tables, *arguments):
        binned.append(tables[0].on_gpu)
        if tables[0].on_gpu:
            raise MemoryError
        return bin_rows(tables, *arguments)

    model = GBMRegressor(n_estimators=1, max_depth=2, max_bin=16, device="cpu")
    expected = model.fit(X, y).booster_.fingerprint
    monkeypatch.setattr(upload, "bin_rows", short_of_memory)
    assert model.set_params(device="cuda").fit(X, y).booster_.fingerprint == expected
    assert binned == [True, False]


@pytest.mark.filterwarnings("ignore:The eval set .* has a base_margin")
@pytest.mark.parametrize("case", ["refit", "auc", "ranking"])
def test_the_memory_check_foresees_the_peak(wide, case, monkeypatch):
    import cupy

    profile, estimates = pytest.importorskip("softgpu").profile, []
    monkeypatch.setattr(prepare, "check_memory", lambda needs, _: estimates.append(needs))
    # At this size, the blocks and batches of the first stage would outweigh the rows.
    monkeypatch.setattr("gpugbm.data.cuts._LEAST_BATCH_BYTES", 1)
    monkeypatch.setattr("gpugbm_kernels.cuda.quantiles.LONG_RUN", 1)
    monkeypatch.setattr(upload, "is_to_upload", lambda *_: False)
    rows, noise = wide[:, :4], wide[:, 4].astype(float)
    grades = np.digitize(rows[:, 0] + noise, [-1, 0, 1])
    model, target, arguments = {
        "refit": (GBMRegressor(objective=Quantile(0.8)), noise, {"sample_weight": abs(noise)}),
        # With margins, as after many trees, few predictions tie.
        "auc": (
            GBMClassifier(eval_metric="auc"),
            grades > 1,
            {"eval_set": [EvalSet(rows, grades > 1, base_margin=noise)]},
        ),
        "ranking": (GBMRanker(), grades, {"qid": np.arange(len(rows)) // 10}),
    }[case]
    model.set_params(n_estimators=1, max_depth=2, max_bin=16, device="cuda")
    with cupy.cuda.using_allocator(None):
        model.fit(rows, target, **arguments)  # Compiling leaves garbage that holds on to arrays.
        gc.collect()
        with profile() as before:
            pass
        with profile() as counted:
            model.fit(rows, target, **arguments)
    peak = counted.host["peak_bytes"] - before.host["peak_bytes"]
    assert 0.85 * peak < sum(estimates[-1].values()) < 1.05 * peak
