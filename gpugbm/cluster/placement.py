"""Decides which worker trains on which partition."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

# A worker keeps up to this multiple of the mean number of rows. It is low because moving a
# partition costs one transfer, while an overloaded worker slows down every tree.
_TOLERATED_OVERLOAD = 1.2


def place_partitions(
    sizes: Sequence[int],
    holders: Sequence[Sequence[str]],
    workers: Sequence[str],
    *,
    evenly: bool = False,
) -> list[str]:
    """Return a worker for each partition: one that holds it, unless that leaves the work uneven.

    `sizes` has each partition's number of rows, and `holders` the workers that have it in memory.
    Only `workers` may be chosen. With `evenly`, no overload is tolerated that a move would lessen.
    """
    assigned: dict[str, list[int]] = {worker: [] for worker in workers}
    loads = dict.fromkeys(workers, 0)

    def give(partition: int, worker: str) -> None:
        assigned[worker].append(partition)
        loads[worker] += sizes[partition]

    # Start from where the partitions are. Those with the fewest choices go first, then the largest.
    choices = [[worker for worker in holding if worker in loads] or workers for holding in holders]
    for partition in sorted(range(len(sizes)), key=lambda p: (len(choices[p]), -sizes[p])):
        give(partition, min(choices[partition], key=loads.__getitem__))

    # Move partitions from the heaviest worker to the lightest, while one is overloaded or one is
    # idle. This ends, because each move lowers the sum of the squared loads.
    tolerated = (1 if evenly else _TOLERATED_OVERLOAD) * sum(sizes) / len(workers)
    while True:
        heaviest, lightest = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        gap = loads[heaviest] - loads[lightest]
        movable = [partition for partition in assigned[heaviest] if 0 < sizes[partition] < gap]
        if not movable or (loads[heaviest] <= tolerated and loads[lightest]):
            break
        partition = min(movable, key=lambda p: abs(2 * sizes[p] - gap))  # nearest to half the gap
        assigned[heaviest].remove(partition)
        loads[heaviest] -= sizes[partition]
        give(partition, lightest)

    placed = {partition: worker for worker in assigned for partition in assigned[worker]}
    return [placed[partition] for partition in range(len(sizes))]


@dataclass(frozen=True)
class Placement:
    """Each partition's number of rows, and its worker."""

    sizes: Sequence[int]
    workers: Sequence[str]

    @property
    def n_rows(self) -> Counter[str]:
        """By worker."""
        n_rows: Counter[str] = Counter()
        for size, worker in zip(self.sizes, self.workers, strict=True):
            n_rows[worker] += size
        return n_rows

    def share_saved_by(self, newcomers: Sequence[str]) -> float:
        """By what share the fullest worker's rows would shrink, if these workers took some."""
        holders, workers = [[one] for one in self.workers], [*self.n_rows, *newcomers]
        moved = Placement(self.sizes, place_partitions(self.sizes, holders, workers, evenly=True))
        return 1 - max(moved.n_rows.values()) / max(self.n_rows.values())


def explain_imbalance(sizes: Sequence[int], placed: Sequence[str], n_workers: int) -> str | None:
    """A note for the user if the rows could not be spread over the workers, or else None."""
    n_used = len({worker for worker, size in zip(placed, sizes, strict=True) if size})
    if n_used < n_workers:
        return (
            f"only {n_used} of {n_workers} workers had rows to train on, as a partition is never "
            "split: repartition X to use them all"
        )
    if max(sizes) > 2 * sum(sizes) / n_workers:
        return (
            f"one partition holds {max(sizes) / sum(sizes):.0%} of the rows, and a partition is "
            f"never split: repartition X to spread the work over the {n_workers} workers"
        )
    return None
