"""Alignment and placement, without a cluster."""

import numpy as np
import pytest

from gpugbm.dask.alignment import plan
from gpugbm.dask.placement import explain_imbalance, place


@pytest.mark.parametrize("seed", range(30))
def test_any_two_partitionings_pair_the_same_rows(seed):
    rng = np.random.default_rng(seed)
    rows = np.arange(rng.integers(0, 20))
    blocks, layouts = {}, {}
    for name in ("X", "y", "qid"):
        pieces = np.split(rows, np.sort(rng.integers(0, len(rows) + 1, rng.integers(0, 8))))
        blocks |= {(name, i): piece for i, piece in enumerate(pieces)}
        layouts[name] = [((name, i), len(piece)) for i, piece in enumerate(pieces)]
    for index, recipe in enumerate(plan(layouts)):
        part = recipe.assemble({key: blocks[key] for key in recipe.keys})
        assert part.X is blocks["X", index] and part.index == index
        assert part.y.tolist() == part.qid.tolist() == part.X.tolist()


def test_a_block_that_is_not_as_long_as_declared_is_an_error():
    (recipe,) = plan({"X": [("x", 3)], "y": [("y", 3)]})
    with pytest.raises(ValueError, match=r"partition 0: a block of y has 4 rows.*declares 3"):
        recipe.assemble({"x": np.zeros((3, 1)), "y": np.zeros(4)})


def test_even_partitions_stay_where_they_lie():
    holders = ["a", "b", "c", "c", "b", "a"]
    assert place([100, 110, 90, 100, 95, 105], [[at] for at in holders], "abc") == holders


def test_partitions_on_one_worker_are_spread_with_the_fewest_moves():
    placed = place([100] * 8, [["a"]] * 8, "abcd")
    assert sorted(placed) == sorted("abcd" * 2)
    assert explain_imbalance([100] * 8, placed, 4) is None


def test_partitions_on_an_unusable_worker_go_to_the_others():
    assert sorted(place([5, 5], [["paused"], ["paused"]], "ab")) == ["a", "b"]


def test_what_cannot_be_spread_is_explained():
    assert "only 2 of 3 workers" in explain_imbalance([5, 5, 0], "abc", 3)
    assert "holds 90% of the rows" in explain_imbalance([90, 5, 5], "abc", 3)
