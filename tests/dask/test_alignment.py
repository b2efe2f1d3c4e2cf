"""The plans that pair each argument's rows with those of X. They need no cluster."""

import numpy as np
import pytest

from gpugbm.dask.alignment import plan_partitions


@pytest.mark.parametrize("seed", range(30))
def test_any_two_partitionings_pair_the_same_rows(seed):
    rng = np.random.default_rng(seed)
    rows = np.arange(rng.integers(0, 20))
    blocks, lengths = {}, {}
    for name in ("X", "y", "qid"):
        pieces = np.split(rows, np.sort(rng.integers(0, len(rows) + 1, rng.integers(0, 8))))
        blocks |= {(name, i): piece for i, piece in enumerate(pieces)}
        lengths[name] = [((name, i), len(piece)) for i, piece in enumerate(pieces)]
    for index, plan in enumerate(plan_partitions(lengths)):
        partition = plan.assemble({key: blocks[key] for key in plan.keys})
        assert partition.X is blocks["X", index] and partition.index == index
        assert partition.y.tolist() == partition.qid.tolist() == partition.X.tolist()


def test_a_block_that_is_not_as_long_as_declared_is_an_error():
    (plan,) = plan_partitions({"X": [("x", 3)], "y": [("y", 3)]})
    with pytest.raises(ValueError, match=r"partition 0: a block of y has 4 rows.*declares 3"):
        plan.assemble({"x": np.zeros((3, 1)), "y": np.zeros(4)})
