"""Tiny runs of the benchmark. They check what is reported, and never how long anything took."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from bench import libraries, processes, tables, workloads
from bench.__main__ import main
from bench.generators import Dense, Sparse
from bench.options import Options
from bench.trial import loss_of

pytestmark = pytest.mark.usefixtures("frozen_heap")

TINY = "--scale", "0.002", "--rounds", "4", "--repeats", "1", "--threads", "1"


@pytest.fixture
def run(tmp_path):
    def run(study, *arguments, status=0):
        path = tmp_path / "results.json"
        assert main([study, *TINY, *arguments, "--output", str(path)]) == status
        document = json.loads(path.read_text())
        assert document["machine"]["cpu"]
        assert document["machine"]["versions"]["numpy"] == np.__version__
        return document["studies"][study]["records"]

    return run


def test_all_libraries_learn_about_as_well(run):
    for record in run("compare", "-w", "tall", "classes", "small", *workloads.USUAL[5:]):
        results = record["libraries"]
        assert list(results)[:3] == ["gpugbm", "xgboost", "lightgbm"]  # oneDAL is optional.
        ours, n_classes = results["gpugbm"], record["n_classes"]
        for result in results.values():
            assert {"fit_seconds", "tree_seconds", "predict_seconds", "row_seconds"} < set(result)
            # Cuts differ, and LightGBM takes longer steps with over two classes.
            assert result["loss"] == pytest.approx(ours["loss"], rel=0.06)
            assert not n_classes or result["loss"] < np.log(n_classes)
        assert ("evaluate" in ours["phase_seconds"]) == (record["name"] == "eval")
        assert {"gradients", "build_histograms", "partition"} < set(ours["kernel_seconds"])


@pytest.mark.gpu
def test_the_gpu_run_gives_the_model_of_the_cpu(run):
    arguments = "-w", "small", "-l", "gpugbm", "--rounds", "2"
    on_cpu, on_gpu = (
        run("compare", *arguments, "--device", device)[0]["libraries"]["gpugbm"]
        for device in ("cpu", "cuda")
    )
    assert on_gpu["fingerprint"] == on_cpu["fingerprint"]
    assert on_gpu["kernel_seconds"].keys() == on_cpu["kernel_seconds"].keys()
    assert on_gpu["device_bytes"] > 0


def test_a_failing_library_is_reported_and_the_others_go_on(run, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setitem(libraries.FITS, "xgboost", fail)
    results = run("compare", "-w", "small", status=1)[0]["libraries"]
    assert results["xgboost"] == {"error": "MemoryError: no room"}
    assert "loss" in results["lightgbm"]


def test_a_parquet_file_stands_in(run, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=1000), "town": rng.choice(["a", "b"], 1000)})
    frame["sold"] = np.where(frame["town"] == "a", "yes", "no")
    frame.loc[:99, "sold"] = None
    frame.to_parquet(path := tmp_path / "rows.parquet")
    (record,) = run("compare", "--parquet", str(path), "--target", "sold", "--scale", "1")
    assert [record[key] for key in ("n_rows", "n_features", "n_classes")] == [720, 2, 2]
    assert record["libraries"]["gpugbm"]["loss"] < 0.5


def test_the_libraries_cross_validate_alike(run, capsys):
    for record in run("cv", "-w", "tall", "small"):
        losses = [result["loss"] for result in record["libraries"].values()]
        assert losses == pytest.approx([losses[0]] * 3, rel=0.06)  # Each draws its own folds.
    assert capsys.readouterr().out.count("one fit of gpugbm") == 2


def test_real_frames_keep_their_categories(run, capsys):
    records = run("frames", "--rounds", "1")
    assert {record["growth"] for record in records} == {"depth 6", "31 leaves"}
    for record in records:
        assert record["n_categorical"] > 0
        assert list(record["libraries"]) == ["gpugbm", "xgboost", "lightgbm"]
    assert "lightgbm, 31 leaves" in capsys.readouterr().out


def test_the_lead_on_frames_is_a_peers_time_over_ours():
    records = [
        {"growth": "g", "libraries": {"gpugbm": {"fit_seconds": 2}, "peer": {"fit_seconds": spent}}}
        for spent in (1, 16)
    ]
    assert tables.frame_speedups(records).split()[-5:] == ["peer,", "g", "2.00", "0.50", "8.00"]


def test_losses_fall_along_the_curve_to_that_of_the_whole_model(run):
    whole = run("compare", "-w", "tall")[0]["libraries"]
    for name, curve in run("curve")[0]["libraries"].items():
        assert curve["rounds"] == [1, 2, 3, 4]
        assert (np.diff(curve["losses"]) < 0).all()
        assert curve["losses"][-1] == whole[name]["loss"]


def test_the_first_round_from_a_dataset_is_that_from_raw_data(run):
    (record,) = run("dataset", "-w", "categories")
    assert record["same_model"]
    assert 0 < record["tree_seconds"] < record["dataset_seconds"]


def test_peers_stay_off_a_cluster_that_cannot_be_private(run, monkeypatch, capsys):
    monkeypatch.setattr(processes, "can_have_private_network", lambda: False)
    local, spread = (record["libraries"] for record in run("drift", "--workers", "2"))
    assert "Leaving out xgboost and lightgbm" in capsys.readouterr().out
    assert list(spread) == ["gpugbm"]
    assert spread["gpugbm"]["fingerprint"] == local["gpugbm"]["fingerprint"]
    assert spread["gpugbm"]["largest_move"] == 0
    assert spread["gpugbm"]["tree_bytes"] > 0


def test_a_fit_on_lazy_data_reports_each_workers_memory(run):
    (record,) = run("stream", "--workers", "1")
    assert record["same_model"] and record["scratch_bytes"] == [0]
    assert record["raw_bytes"] < record["peak_bytes"][0] < record["memory_limit"]


def test_ratios_to_the_local_fit_pair_the_fits_of_each_turn(run):
    records = run("dask", "-l", "gpugbm", "--workers", "1", "--repeats", "2")
    local, spread = (record["libraries"]["gpugbm"] for record in records)
    ratios = np.divide(spread["all_fit_seconds"], local["all_fit_seconds"])
    assert len(ratios) == 2
    assert spread["over_local"] == pytest.approx(ratios.mean())
    assert 0 < spread["over_beside_idle"] != spread["over_local"]


@pytest.mark.parametrize("source", [Dense(3000, 3, seed=1), Sparse(10_000, 2500, seed=1)])
def test_any_range_of_rows_is_drawn_alike(source):
    (X, y), (X_part, y_part) = source.rows(0, 1000), source.rows(431, 900)
    assert (X[431:900] != X_part).sum() == 0
    np.testing.assert_array_equal(y[431:900], y_part)
    assert (replace(source, seed=2).rows(0, 1000)[1] != y).any()


def test_the_columns_are_of_every_kind():
    X, _ = Dense(10, 2, seed=0, n_nearly_zero=2).rows(0, 50_000)
    assert X[:, 5].mean() > 5 * np.median(X[:, 5])
    assert len(np.unique(X[:, 3])) == 8
    np.testing.assert_allclose((X[:, 7:] != 0).mean(axis=0), [0.1, 0.001, 0.001], rtol=0.5)


def test_the_stand_in_for_diamonds_is_named(monkeypatch):
    monkeypatch.setattr(workloads, "find_spec", lambda _: None)
    (problem,) = workloads.choose(Options(workloads=("small",)))
    assert "generated in place of diamonds" in tables.title(problem.describe())


def test_log_loss_is_that_of_scikit_learn():
    rng = np.random.default_rng(0)
    y, chances = rng.integers(3, size=50), rng.dirichlet([1, 1, 1], 50)
    assert loss_of(chances, y, 3) == pytest.approx(log_loss(y, chances))
    assert loss_of(chances[:, 0], y == 0, 2) == pytest.approx(log_loss(y == 0, chances[:, 0]))


def test_the_mean_lead_is_over_the_best_peer_on_headline_workloads():
    def record(name, *seconds):
        results = ({"fit_seconds": spent} for spent in seconds)
        return {"name": name, "libraries": dict(zip(libraries.FITS, results, strict=False))}

    records = record("tall", 1, 2, 5), record("wide", 1, 9, 8), record("eval", 1, 99, 99)
    assert tables.mean_speedup(records, "fit_seconds") == {
        "lead": pytest.approx(4),
        "over": ["tall", "wide"],
    }
