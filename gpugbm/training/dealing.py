"""Deals rows out to folds at random, and yet alike however the rows are partitioned.

What is dealt are *units*: single rows, or whole groups. They are ordered by a hash of the seed and
of the row's number or the group's id. Each class is a *stratum* that is dealt on its own, so that
every fold gets its share of it. A stratum's only unit is never held out, since the fold that held
it out could not learn its class. A row that has several labels goes by the rarest.

All ranks must call the public functions together. They return each row's fold number, int32 [row]
on the device, with `NEVER_HELD_OUT` for a row that all folds train on.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpugbm.collective import Collective, SingleRank
from gpugbm.data.arrays import count_codes
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.quantiles import OrderStatistics
from gpugbm.data.row_hashes import mix_values
from gpugbm.fold_plan import NEVER_HELD_OUT
from gpugbm_kernels.device import Array, Device, to_host


class _Groups(NamedTuple):
    """The groups of all ranks, ascending by id, on the host."""

    ids: np.ndarray
    sizes: np.ndarray  # in rows
    strata: np.ndarray  # the rarest class that each one has
    of_row: np.ndarray  # for each of this rank's rows, the position of its group


def deal_folds(
    info: MetaInfo,
    groups: Array | None,
    n_folds: int,
    seed: int,
    device: Device,
    collective: Collective,
) -> Array:
    """Share out each stratum evenly, and all rows too. A row's group is never divided."""
    if groups is None:
        strata = _strata_of(info, device, collective)
        counts = collective.allreduce(count_codes(strata, _count_strata(info)))
        dealt = counts * (counts > 1)
        _check_enough(int(dealt.sum()), n_folds, "row", info)
        # As with cards, one stratum goes on where the last ended. Of the first n cards,
        # fold f gets (n + n_folds - 1 - f) // n_folds.
        cards = np.append(0, dealt.cumsum())[:, None] + np.arange(n_folds)[::-1]
        keys = _hash(info.row_numbers(device.xp), seed, device)
        return _fill_folds(keys, strata, np.diff(cards // n_folds, axis=0), device, collective)

    table = _list_groups(info, groups, device, collective)
    # Large groups come first, so that small ones can even out the folds. Within a factor of two in
    # size, the seed decides.
    magnitudes = np.frexp(table.sizes)[1]
    order = np.lexsort((to_host(_hash(table.ids, seed, device)), -magnitudes, table.strata))
    order = order[np.bincount(table.strata)[table.strata[order]] > 1]
    _check_enough(len(order), n_folds, "group", info)
    numbers = np.full(len(table.ids), NEVER_HELD_OUT, np.int32)
    numbers[order] = list(_to_lightest_folds(table.sizes[order], table.strata[order], n_folds))
    return device.asarray(numbers[table.of_row])


def deal_fraction(
    info: MetaInfo, fraction: float, seed: int, device: Device, collective: Collective
) -> Array:
    """Give fold 0 a fraction of each class's rows or, for a ranker, of the queries."""
    if info.qid is None:
        units, of_row = info.row_numbers(device.xp), None
        strata = _strata_of(info, device, collective)
    else:
        units, _, strata, of_row = map(
            device.asarray, _list_groups(info, info.qid, device, collective)
        )
        collective = SingleRank()  # Every rank has all of the queries now.
    counts = collective.allreduce(count_codes(strata, _count_strata(info)))
    # A metric needs a row, and AUC needs one of each of two classes. So those get at least one.
    least = counts >= np.sort(counts)[-2:][0]
    held = np.minimum(np.maximum(np.rint(fraction * counts), least), np.maximum(counts - 1, 0))
    if not held.any():
        row = "row" if info.classes is None else "row of each class"
        raise ValueError(
            "validation_fraction can hold nothing out, as there is only one "
            f"{row if info.qid is None else 'query'} (n_samples={info.n_global_rows})."
        )
    sizes = held.astype(np.int64)[:, None]
    numbers = _fill_folds(_hash(units, seed, device), strata, sizes, device, collective)
    return numbers if of_row is None else numbers[of_row]


def _to_lightest_folds(sizes: np.ndarray, strata: np.ndarray, n_folds: int) -> Iterator[int]:
    """Give each group in turn to the fold with the fewest rows of its stratum, and then in all."""
    loads, current = [(0, 0, fold) for fold in range(n_folds)], None  # a heap
    for size, stratum in zip(sizes.tolist(), strata.tolist(), strict=True):
        if stratum != current:
            loads, current = sorted((0, total, fold) for _, total, fold in loads), stratum
        of_stratum, total, fold = loads[0]
        heapq.heapreplace(loads, (of_stratum + size, total + size, fold))
        yield fold


def _check_enough(n_units: int, n_folds: int, unit: str, info: MetaInfo) -> None:
    if n_units < n_folds:
        raise ValueError(
            f"{n_folds} folds need at least as many {unit}s to hold out, but there are {n_units} "
            f"(n_samples={info.n_global_rows})."
        )


def _count_strata(info: MetaInfo) -> int:
    return len(info.target) if info.is_multilabel else info.n_classes or 1


def _strata_of(info: MetaInfo, device: Device, collective: Collective) -> Array:
    """Each row's class code or its rarest label, as uint16. Without classes, there is one stratum.

    A row without any label goes with those of the commonest.
    """
    if info.classes is None:
        return device.xp.zeros(info.n_rows, np.uint16)
    if not info.is_multilabel:
        return info.target[0].astype(np.uint16)
    counts = collective.allreduce(np.array([int(label.sum()) for label in info.target]))
    commonest, *others = np.argsort(-counts, kind="stable").tolist()
    strata = device.xp.full(info.n_rows, commonest, np.uint16)
    for label in others:
        strata[info.target[label] == 1] = label
    return strata


def _hash(numbers: Array, seed: int, device: Device) -> Array:
    """Random keys for int64 numbers. They avoid the extremes, which `OrderStatistics` reserves."""
    hashes = device.xp.full(len(numbers), seed, np.int64)
    # Twice, since the hash starts from `seed ^ number`, in which nearby seeds only swap rows.
    for values in (device.xp.zeros_like(hashes), numbers):
        mix_values(hashes, values, device)
    return hashes >> 1


def _fill_folds(
    keys: Array, strata: Array, sizes: np.ndarray, device: Device, collective: Collective
) -> Array:
    """In each stratum, give fold 0 the units with the lowest keys, fold 1 the next, and so on.

    `sizes` is int64 [stratum, fold], over all ranks. Units that are left over are never held out.
    """
    xp, (n_strata, n_folds) = device.xp, sizes.shape
    starts = np.append(0, count_codes(strata, n_strata).cumsum())
    by_stratum = keys[xp.argsort(strata, kind="stable")]
    statistics = OrderStatistics(by_stratum, starts, None, device, collective)
    ends = sizes.cumsum(axis=1)
    last_keys = np.full(ends.shape, -statistics.missing)
    last_keys[ends > 0] = statistics.select(np.nonzero(ends)[0], ends[ends > 0])
    numbers = xp.zeros(len(keys), np.int32)
    for of_fold in last_keys.T:
        numbers += keys > device.asarray(of_fold.copy())[strata]
    numbers[numbers == n_folds] = NEVER_HELD_OUT
    return numbers


def _list_groups(info: MetaInfo, groups: Array, device: Device, collective: Collective) -> _Groups:
    classes = to_host(_strata_of(info, device, collective))
    class_sizes = collective.allreduce(count_codes(classes, _count_strata(info)))
    rarity = np.argsort(np.argsort(class_sizes, kind="stable"))  # 0 for the rarest class
    mine = _join_groups(to_host(groups), np.ones(info.n_rows, np.int64), rarity[classes])
    ids, sizes, strata = map(np.concatenate, zip(*collective.allgather(mine[:3]), strict=True))
    table = _join_groups(ids, sizes, strata)
    return table._replace(of_row=np.searchsorted(table.ids, mine.ids)[mine.of_row])


def _join_groups(ids: np.ndarray, sizes: np.ndarray, strata: np.ndarray) -> _Groups:
    """Join the parts that have the same id. `of_row` then says which group each part is in."""
    distinct, group_of = np.unique(ids, return_inverse=True)
    totals, least = np.zeros(len(distinct), np.int64), np.full(len(distinct), strata.max(initial=0))
    np.add.at(totals, group_of, sizes)
    np.minimum.at(least, group_of, strata)
    return _Groups(distinct, totals, least, group_of)
