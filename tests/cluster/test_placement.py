"""Which worker trains on which partition. Each letter here is a worker."""

from gpugbm.cluster.placement import explain_imbalance, place_partitions


def test_even_partitions_stay_where_they_lie():
    holders = ["a", "b", "c", "c", "b", "a"]
    assert (
        place_partitions([100, 110, 90, 100, 95, 105], [[at] for at in holders], "abc") == holders
    )


def test_partitions_on_one_worker_are_spread_with_the_fewest_moves():
    placed = place_partitions([100] * 8, [["a"]] * 8, "abcd")
    assert sorted(placed) == sorted("abcd" * 2)
    assert explain_imbalance([100] * 8, placed, 4) is None


def test_partitions_on_an_unusable_worker_go_to_the_others():
    assert sorted(place_partitions([5, 5], [["paused"], ["paused"]], "ab")) == ["a", "b"]


def test_what_cannot_be_spread_is_explained():
    assert "only 2 of 3 workers" in explain_imbalance([5, 5, 0], "abc", 3)
    assert "holds 90% of the rows" in explain_imbalance([90, 5, 5], "abc", 3)
