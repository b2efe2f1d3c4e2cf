"""What a tree may cost on a GPU, in counts that the emulator takes. See docs/performance.md."""

import functools

import numpy as np
import pytest

from bench.generators import Dense
from gpugbm import GBMClassifier

pytestmark = pytest.mark.gpu
DEPTH, N_COLUMNS = 8, 28
MIDDLE = 25  # the round that is counted
SMALL, LARGE = 100_000, 200_000
HOT = ("add_bytes", "count_exponents", "search_numbers", "partition", "reach_leaves", "derive")


@functools.cache
def count_a_tree(n_rows, one_value=False):
    """The host's counts, each kernel's, and the cells added, for one tree of a fit."""
    profile = pytest.importorskip("softgpu").profile()
    X, y = Dense(N_COLUMNS, 2, seed=0).rows(0, n_rows)
    if one_value:
        X[np.random.default_rng(0).random(n_rows) < 0.9, ::2] = 0
    counted = []

    def watch(event):
        if event.round == MIDDLE - 1:
            counted.append(profile.__enter__())
        elif event.round == MIDDLE:
            profile.__exit__(None, None, None)

    # The CPU grows the trees before it, but for the two that warm up and record the graph.
    model = GBMClassifier(n_estimators=MIDDLE - 2, max_depth=DEPTH, device="cpu").fit(X, y)
    model.set_params(n_estimators=MIDDLE + 1, device="cuda", warm_start=True, callbacks=[watch])
    tree = model.fit(X, y).booster_._model.trees[MIDDLE]
    depth = np.zeros(len(tree.left), int)
    built = n_rows
    for node in np.flatnonzero(tree.left >= 0):
        children = slice(tree.left[node], tree.left[node] + 2)
        depth[children] = depth[node] + 1
        built += tree.count[children].min() * (depth[node] + 1 < DEPTH)
    return counted[0].host, dict(counted[0].kernels), built * N_COLUMNS


def growth(count, kernel=None):
    """Per added row and per added cell, which leaves out what a tree costs whatever its rows."""
    (_, few, few_cells), (_, many, many_cells) = count_a_tree(SMALL), count_a_tree(LARGE)
    added = sum(many[name][count] - few[name][count] for name in ([kernel] if kernel else many))
    return added / (LARGE - SMALL), added / (many_cells - few_cells)


def within(what, figure, budget):
    print(f"{what}: {figure:.2f}")
    return 0 < figure <= budget


def test_the_host_waits_once():
    host, _, _ = count_a_tree(SMALL)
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


@pytest.mark.parametrize("options", [{}, {"one_value": True}], ids=["plain", "90% one value"])
def test_lanes_keep_to_their_own_banks(options):
    counts = count_a_tree(SMALL, **options)[1]["add_bytes"]
    passes = counts["shared_wavefronts"] / counts["shared_accesses"]
    assert within("bank passes per access", passes, 1.2)


def test_grids_over_rows_fill_every_multiprocessor():
    import cupy

    n_sms = cupy.cuda.Device().attributes["MultiProcessorCount"]
    for name in ("add_bytes", "count_exponents", "partition", "reach_leaves"):
        counts = count_a_tree(SMALL)[1][name]
        assert counts["threads"] / counts["launches"] >= 1024 * n_sms


def test_hot_kernels_have_no_stack():
    kernels = count_a_tree(SMALL)[1]
    assert {name: kernels[name]["stack_bytes"] for name in HOT} == dict.fromkeys(HOT, 0)
