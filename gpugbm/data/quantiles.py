"""Exact weighted quantiles of values that are spread over ranks. No value leaves its rank."""

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import count_codes
from gpugbm_kernels.device import Array, Device, to_host

# A collective call costs about as much as this many searches, so few questions go in big strides.
_SEARCHES_PER_CALL = 1 << 13
_MOST_BITS_PER_CALL = 8


def keys_of(values: Array, device: Device, key_dtype: type = np.int64) -> Array:
    """Integers that sort as these floats do. See `binary_search.sort_key`."""
    keys = device.xp.empty(len(values), key_dtype)
    device.write_sort_keys(values[:, None], keys[None, :])
    return keys


def values_of(keys: np.ndarray, key_dtype: type = np.int64) -> np.ndarray:
    """The float64 values that these keys stand for."""
    sizes = np.abs(keys).astype(key_dtype).view(f"f{np.dtype(key_dtype).itemsize}")
    return np.where(keys < 0, -sizes, sizes).astype(np.float64)


def distinct_keys(keys: np.ndarray, missing: int) -> np.ndarray:
    """Each row's distinct keys, ascending and padded with `missing`. `-missing` is no key."""
    keys = np.sort(np.where(keys == -missing, missing, keys))
    keys[:, 1:][keys[:, 1:] == keys[:, :-1]] = missing
    return np.sort(keys)


class SortedRuns:
    """Runs of keys (columns, or leaves), each sorted on every rank, and asked about as one.

    Questions are int64 host arrays: `runs` names the run of each. All ranks ask the same.
    """

    def __init__(
        self,
        keys: Array,
        starts: np.ndarray,
        weights: Array | None,
        device: Device,
        collective: Collective,
    ) -> None:
        """Takes over `keys` and the positive integer `weights`, and sorts them in place."""
        device.sort_runs(keys, starts, weights)
        self.n_runs = len(starts) - 1
        self.key_dtype = keys.dtype.type
        self.missing = int(np.iinfo(keys.dtype).max)  # the key of NaN, above all others
        self._keys, self._starts, self._totals = keys, device.asarray(starts), weights
        self._device, self._xp, self._collective = device, device.xp, collective

    def weight_below(self, runs: np.ndarray, keys: np.ndarray | int) -> np.ndarray:
        return to_host(self._weight_below(*self._ask(runs, keys)))

    def count_outside(self, runs: np.ndarray, low: int, high: int) -> np.ndarray:
        """How many keys are below `low`, or not below `high`."""
        at, lows = self._ask(runs, low)
        inside = self._place(at, self._xp.full_like(lows, high)) - self._place(at, lows)
        return to_host(self._collective.allreduce(self._starts[at + 1] - self._starts[at] - inside))

    def after(self, runs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The least key above each, or `missing`."""
        at, keys = self._ask(runs, keys)
        places = self._place(at, keys + 1)
        mine = self._read(self._keys, places, places < self._starts[at + 1], self.missing)
        return -to_host(self._collective.allreduce(-mine, "max"))

    def before(self, runs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The greatest key below each, or `-missing`."""
        at, keys = self._ask(runs, keys)
        places = self._place(at, keys) - 1
        mine = self._read(self._keys, places, places >= self._starts[at], -self.missing)
        return to_host(self._collective.allreduce(mine, "max"))

    def select(self, runs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The least key at or below which there is at least each (positive) weight."""
        at, wanted = self._ask(runs, weights)
        if self._collective.size > 1:
            return to_host(self._narrow_down(at, wanted))
        if self._totals is None:
            places = self._starts[at] + wanted - 1
        else:
            places = self._device.search_runs(self._totals, self._starts, at, wanted)
        return to_host(self._keys[places]).astype(np.int64)

    def few_keys(self, most: int) -> np.ndarray:
        """Each run's distinct keys, as a row of `most + 1` that is padded with `missing`.

        Of a run that has more than `most`, the row tells only that: it has no padding.
        """
        mine = self._xp.full((self.n_runs, most + 1), self.missing, np.int64)
        self._device.list_distinct(self._keys, self._starts, mine)
        found = to_host(mine)
        many = (
            self._collective.allreduce((found[:, -1] != self.missing).astype(np.int64), "max") > 0
        )
        pooled = np.hstack(self._collective.allgather(found[~many]))
        found[~many], found[many] = distinct_keys(pooled, self.missing)[:, : most + 1], 0
        return found

    def _narrow_down(self, at: Array, wanted: Array) -> Array:
        """Find the keys a few bits at a time: the greatest with too little weight below it."""
        xp, n_bits = self._xp, 8 * self._keys.itemsize
        found = xp.full(len(at), -self.missing - 1, np.int64)
        stride = (_SEARCHES_PER_CALL // max(len(at), 1)).bit_length()
        stride = min(max(stride, 1), _MOST_BITS_PER_CALL)
        while n_bits and len(at):
            taken = min(stride, n_bits)
            n_bits -= taken
            steps = xp.arange(1, 1 << taken, dtype=np.int64) << n_bits
            trials = (found[:, None] + steps).ravel()
            below = self._weight_below(xp.repeat(at, len(steps)), trials).reshape(len(at), -1)
            found += (below < wanted[:, None]).sum(axis=1) << n_bits
        return found

    def _ask(self, runs: np.ndarray, numbers: np.ndarray | int) -> tuple[Array, Array]:
        both = (np.array(array, np.int64) for array in np.broadcast_arrays(runs, numbers))
        return self._device.asarray(next(both)), self._device.asarray(next(both))

    def _place(self, at: Array, keys: Array) -> Array:
        return self._device.search_runs(self._keys, self._starts, at, keys)

    def _weight_below(self, at: Array, keys: Array) -> Array:
        places = self._place(at, keys)
        mine = places - self._starts[at]
        if self._totals is not None:
            mine = self._read(self._totals, places - 1, mine > 0, 0)
        return self._collective.allreduce(mine)

    def _read(self, array: Array, places: Array, exists: Array, otherwise: int) -> Array:
        if not len(array):
            return self._xp.full(len(places), otherwise, np.int64)
        return self._xp.where(exists, array[places * exists].astype(np.int64), otherwise)


def weighted_quantiles(
    values: Array,
    groups: Array,
    n_groups: int,
    weights: Array | None,
    level: float,
    device: Device,
    collective: Collective,
) -> np.ndarray:
    """Each group's least value with `level` of its weight at or below it; NaN if it is empty."""
    xp = device.xp
    order = xp.argsort(groups.astype(np.min_scalar_type(n_groups)), kind="stable")
    starts = np.append(0, np.cumsum(count_codes(groups, n_groups)))
    weights = None if weights is None else weights[order]
    runs = SortedRuns(keys_of(values[order], device), starts, weights, device, collective)
    totals = runs.weight_below(np.arange(n_groups), runs.missing)
    present = np.flatnonzero(totals)
    # In whole numbers, so that equal weights give what no weights give.
    above, below = round(level * 10**12), 10**12
    wanted = [max(1, -(-total * above // below)) for total in totals[present].tolist()]
    quantiles = np.full(n_groups, np.nan)
    quantiles[present] = values_of(runs.select(present, np.array(wanted, np.int64)))
    return quantiles
