"""Decides which worker trains on which partition."""

from collections.abc import Sequence

# Moving a partition costs one transfer; leaving a worker overloaded costs a share of every tree.
_TOLERATED_OVERLOAD = 1.2


def place(
    sizes: Sequence[int], holders: Sequence[Sequence[str]], workers: Sequence[str]
) -> list[str]:
    """A worker for each partition: one that holds it, unless that leaves the work uneven."""
    shares: dict[str, list[int]] = {worker: [] for worker in workers}
    loads = dict.fromkeys(workers, 0)

    def give(partition: int, worker: str) -> None:
        shares[worker].append(partition)
        loads[worker] += sizes[partition]

    choices = [[worker for worker in holding if worker in loads] or workers for holding in holders]
    for partition in sorted(range(len(sizes)), key=lambda p: (len(choices[p]), -sizes[p])):
        give(partition, min(choices[partition], key=loads.__getitem__))

    tolerated = _TOLERATED_OVERLOAD * sum(sizes) / len(workers)
    while True:  # each move lowers the sum of the squared loads
        heaviest, lightest = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        gap = loads[heaviest] - loads[lightest]
        movable = [partition for partition in shares[heaviest] if 0 < sizes[partition] < gap]
        if not movable or (loads[heaviest] <= tolerated and loads[lightest]):
            break
        partition = min(movable, key=lambda p: abs(2 * sizes[p] - gap))
        shares[heaviest].remove(partition)
        loads[heaviest] -= sizes[partition]
        give(partition, lightest)

    placed = {partition: worker for worker, share in shares.items() for partition in share}
    return [placed[partition] for partition in range(len(sizes))]


def explain_imbalance(sizes: Sequence[int], placed: Sequence[str], n_workers: int) -> str | None:
    """Why the rows are not spread over the workers, if they are not."""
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
