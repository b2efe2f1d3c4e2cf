"""What a tree may cost on a GPU, in counts that the emulator takes. See docs/performance.md."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

from bench.generators import Dense
from gpugbm import GBMClassifier, GBMRanker
from gpugbm.model.tree import Tree

pytestmark = pytest.mark.gpu
DEPTH, N_COLUMNS = 8, 28
MIDDLE = 25  # the round that is counted
SMALL, LARGE = 100_000, 200_000
FEW, SHALLOW = 20_000, 2  # the rows and depth of the fits whose atomics are compared
HOT = ("add_bytes", "count_exponents", "search_numbers", "partition", "reach_leaves", "derive")


class Counts(NamedTuple):
    host: dict
    kernels: dict
    tree: Tree

    def total(self, count, kernels=None):
        names = self.kernels.keys() & (kernels or self.kernels)
        return sum(self.kernels[name][count] for name in names)


def count_last_round(X, y, weight=None, n_rounds=MIDDLE + 1, n_on_gpu=2, **params):
    """The CPU grows the earlier trees, and checks those of the GPU."""
    profile, counted = pytest.importorskip("softgpu").profile(), []

    def watch(event):
        if event.round == n_rounds - 2:
            counted.append(profile.__enter__())
        elif event.round == n_rounds - 1:
            profile.__exit__(None, None, None)

    model = GBMClassifier(n_estimators=n_rounds, device="cpu", **params)
    expected = model.fit(X, y, weight).booster_.fingerprint
    model.set_params(n_estimators=n_rounds - n_on_gpu).fit(X, y, weight)
    model.set_params(n_estimators=n_rounds, device="cuda", warm_start=True, callbacks=[watch])
    booster = model.fit(X, y, weight).booster_
    assert booster.fingerprint == expected
    return Counts(counted[0].host, dict(counted[0].kernels), booster._model.trees[-1])


def tall_rows(n_rows):
    return Dense(N_COLUMNS, 2, seed=0).rows(0, n_rows)


@functools.cache
def count_a_tree(n_rows, depth=DEPTH):
    return count_last_round(*tall_rows(n_rows), max_depth=depth)


def depths_of(tree):
    depth = np.zeros(len(tree.left), int)
    for node in np.flatnonzero(tree.left >= 0):
        depth[tree.left[node] :][:2] = depth[node] + 1
    return depth


def count_cells(tree):
    """Those of the root, and of the smaller child of each split above the last level."""
    left = tree.left[(tree.left >= 0) & (depths_of(tree) + 1 < DEPTH)]
    return (tree.count[0] + np.minimum(tree.count[left], tree.count[left + 1]).sum()) * N_COLUMNS


def growth(count, kernel=None):
    """Per added row and per added cell, which leaves out what a tree costs whatever its rows."""
    few, many, kernels = count_a_tree(SMALL), count_a_tree(LARGE), kernel and [kernel]
    added = many.total(count, kernels) - few.total(count, kernels)
    return added / (LARGE - SMALL), added / (count_cells(many.tree) - count_cells(few.tree))


def within(what, figure, budget):
    print(f"{what}: {figure:.2f}")
    return 0 < figure <= budget


def test_the_host_waits_once():
    host = count_last_round(*tall_rows(500), n_rounds=4, n_on_gpu=3, max_bin=4, max_depth=3).host
    assert within("host waits", host["syncs"], 1)
    assert within("host launches", host["launches"] + host["graph_launches"], 4)


def test_memory_sectors_per_row():
    for kernel in HOT:
        print(f"{kernel}: {growth('sectors', kernel)[0]:.2f} sectors per row")
    assert within("sectors per row", growth("sectors")[0], 16)


def test_histogram_cost_per_cell():
    assert within("instructions per cell", growth("instructions", "add_bytes")[1], 12)
    # Two atomics for each of a row's 32 padded cells, and the looks for sums that might overflow.
    accesses = 32 * growth("shared_accesses", "add_bytes")[1] * N_COLUMNS / 32
    assert within("shared accesses per padded cell", accesses, 2.2)


def test_lanes_keep_to_their_own_banks():
    X, y = tall_rows(5000)
    X[np.random.default_rng(0).random(len(X)) < 0.9, ::2] = 0
    for counts in count_a_tree(SMALL), count_last_round(X, y, max_depth=2):
        kernel = counts.kernels["add_bytes"]
        passes = kernel["shared_wavefronts"] / kernel["shared_accesses"]
        assert within("bank passes per access", passes, 1.2)


def test_decaying_weights_take_few_global_atomics():
    weight = 2.0 ** np.linspace(-16, 0, FEW)
    weighted = count_last_round(*tall_rows(FEW), weight, max_depth=SHALLOW)
    ratio = weighted.total("global_atomics") / count_a_tree(FEW, SHALLOW).total("global_atomics")
    assert within("global atomics, over those without weights", ratio, 2.5)


def test_late_rounds_of_an_easy_fit_take_few_global_atomics():
    """Most rows are nearly certain by then, and those at the boundary have far larger gradients."""
    X, _ = tall_rows(FEW)
    easy = count_last_round(
        X, X[:, 0] > X[:, 2], n_rounds=150, learning_rate=1, max_depth=SHALLOW, min_child_weight=0
    )
    ratio = easy.total("global_atomics") / count_a_tree(FEW, SHALLOW).total("global_atomics")
    assert within("global atomics, over those of a hard fit", ratio, 2.5)


def test_fine_columns_are_summed_in_shared_memory(monkeypatch):
    """One thread block takes all rows, which is about its share of five million."""
    monkeypatch.setattr("gpugbm_kernels.cuda.launch_shapes.SHAPES.histogram_min_rows", FEW)
    X, y = tall_rows(FEW)
    kernel = count_last_round(X[:, :4], y, n_rounds=3, max_bin=1000, max_depth=1).kernels[
        "add_fine"
    ]
    assert within("global atomics for each fine cell", kernel["global_atomics"] / (4 * FEW), 0.15)
    assert kernel["stack_bytes"] == 0


def test_half_the_rows_and_columns_save_histogram_work():
    half = count_last_round(*tall_rows(SMALL), max_depth=DEPTH, subsample=0.5, colsample_bytree=0.5)
    kernels = "add_bytes", "gather_columns", "separate_idle_rows"
    for count in "instructions", "shared_accesses":
        ratio = half.total(count, kernels) / count_a_tree(SMALL).total(count, kernels)
        assert within(f"{count}, over those with all", ratio, 0.6)


def test_the_search_moves_a_histogram_about_twice():
    counts, (X, _) = count_a_tree(SMALL), tall_rows(SMALL)
    n_bins = sum(min(256, len(np.unique(column))) for column in X.T)
    n_histograms = (depths_of(counts.tree) < DEPTH).sum()
    moved = counts.total("sectors", ["search_numbers", "pick_numeric_splits"])
    assert within("sectors, over the histograms'", moved / (n_histograms * n_bins / 2), 3)


def test_ranking_reads_few_sectors():
    rng = np.random.default_rng(0)
    qid = np.repeat(np.arange(12), rng.integers(2, 240, 12))
    X, y = rng.normal(size=(len(qid), 1)), rng.integers(0, 5, len(qid))
    with pytest.importorskip("softgpu").profile() as counted:
        GBMRanker(n_estimators=1, max_depth=1, device="cuda").fit(X, y, qid=qid)
    kernels = dict(counted.kernels)
    sectors = kernels["_sort_by_counting"]["sectors"] + kernels["_write_lambdas"]["sectors"]
    assert within("sectors per row, to sort and to sum pairs", sectors / len(qid), 25)
    assert kernels["_write_lambdas"]["stack_bytes"] == 0


def serial_instructions(counts):
    """Those of the launches that are a single thread block."""
    small = [
        name for name, one in counts.kernels.items() if one["threads"] <= 256 * one["launches"]
    ]
    return counts.total("longest", small)


def test_little_of_a_tree_is_serial():
    assert within("depth-wise", serial_instructions(count_a_tree(SMALL)), 15_000)
    X, y = tall_rows(5000)
    params = {"max_depth": None, "max_leaves": 255, "grow_policy": "lossguide", "max_bin": 32}
    best_first = count_last_round(X[:, :4], y, min_child_weight=0, **params)
    assert len(best_first.tree.left) == 2 * 255 - 1
    assert within("best first", serial_instructions(best_first), 200_000)


def test_steps_with_nothing_to_split_clear_nothing():
    X, _ = tall_rows(500)
    counts = count_last_round(X, X[:, 3] > 0, n_rounds=3, max_depth=DEPTH)
    assert len(counts.tree.left) == 3
    one_histogram = N_COLUMNS * 256 / 2
    n_warps = counts.total("threads", ["clear_builds"]) / 32  # each reads the number of builds
    cleared = (counts.total("sectors", ["clear_builds"]) - n_warps) / one_histogram
    assert within("histograms cleared", cleared, 2)


def test_grids_over_rows_fill_every_multiprocessor():
    import cupy

    n_sms = cupy.cuda.Device().attributes["MultiProcessorCount"]
    for name in ("add_bytes", "count_exponents", "partition", "reach_leaves"):
        counts = count_a_tree(SMALL).kernels[name]
        assert counts["threads"] / counts["launches"] >= 1024 * n_sms


def test_hot_kernels_have_no_stack():
    kernels = count_a_tree(SMALL).kernels
    assert {name: kernels[name]["stack_bytes"] for name in HOT} == dict.fromkeys(HOT, 0)
