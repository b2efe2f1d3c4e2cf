"""Exact weighted quantiles of values that are spread over ranks, without gathering the values.

A sketch would make the result depend on the partitioning. Here each rank sorts its own values, and
can then tell by binary search how much of its weight lies below any value. An allreduce adds up
those answers, and a search over all possible values finds the one with the wanted weight below it.

The values are handled as keys, which are integers that sort as the floats do, so that the search
can go bit by bit. Weights are integers too, so their sums are exact.
"""

import numpy as np

from gpugbm.collective import Collective
from gpugbm_kernels.device import Array, Device, to_host

# A collective call costs about as much as this many binary searches. So the fewer quantiles are
# sought at once, the more bits of each `_search_bits` settles in one call.
_SEARCHES_PER_CALL = 1 << 13
_MOST_BITS_PER_CALL = 8


def to_keys(values: Array, device: Device, key_dtype: type = np.int64) -> Array:
    """The keys of a 1-D array of floats; see `binary_search.sort_key` in the kernels."""
    keys = device.xp.empty(len(values), key_dtype)
    device.write_sort_keys(values[:, None], keys[None, :])
    return keys


def from_keys(keys: np.ndarray, key_dtype: type = np.int64) -> np.ndarray:
    """The float64 values that these keys stand for."""
    magnitudes = np.abs(keys).astype(key_dtype).view(f"f{np.dtype(key_dtype).itemsize}")
    return np.where(keys < 0, -magnitudes, magnitudes).astype(np.float64)


def distinct_keys(keys: np.ndarray, missing: int) -> np.ndarray:
    """Each row's distinct keys, ascending and padded with `missing` to the same shape.

    `-missing`, which `OrderStatistics.before` returns if there is no key, is dropped too.
    """
    keys = np.sort(np.where(keys == -missing, missing, keys))
    keys[:, 1:][keys[:, 1:] == keys[:, :-1]] = missing
    return np.sort(keys)


class OrderStatistics:
    """Answers questions about the order of keys, as if all ranks' keys were sorted together.

    It holds several independent runs of keys, one for each column. Run `r` consists of
    `keys[starts[r]:starts[r + 1]]` of every rank.

    The methods answer many questions at once: question `i` is about the run `runs[i]`. Arguments
    and results are int64 host arrays. All ranks must ask the same questions together, and they get
    the same answers.
    """

    def __init__(
        self,
        keys: Array,
        starts: np.ndarray,
        weights: Array | None,
        device: Device,
        collective: Collective,
    ) -> None:
        """Overwrites `keys` and the positive int64 `weights`. Without these, each key weighs 1."""
        device.sort_runs(keys, starts, weights)
        self.n_runs = len(starts) - 1
        self.key_dtype = keys.dtype.type
        self.missing = int(np.iinfo(keys.dtype).max)  # the key of NaN, above all others
        self._keys, self._starts, self._running_weights = keys, device.asarray(starts), weights
        self._device, self._xp, self._collective = device, device.xp, collective

    def weight_below(self, runs: np.ndarray, keys: np.ndarray | int) -> np.ndarray:
        """The total weight of the keys below each given one. Below `missing` are all but NaN."""
        return to_host(self._weight_below(*self._to_device(runs, keys)))

    def count_outside(self, runs: np.ndarray, low: int, high: int) -> np.ndarray:
        """How many keys lie outside `low <= key < high`, whatever their weights."""
        at, lows = self._to_device(runs, low)
        inside = self._lower_bound(at, self._xp.full_like(lows, high)) - self._lower_bound(at, lows)
        return to_host(self._collective.allreduce(self._starts[at + 1] - self._starts[at] - inside))

    def after(self, runs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The least key above each given one, or `missing` if there is none."""
        at, keys = self._to_device(runs, keys)
        positions = self._lower_bound(at, keys + 1)
        mine = self._take(self._keys, positions, positions < self._starts[at + 1], self.missing)
        return -to_host(self._collective.allreduce(-mine, "max"))

    def before(self, runs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The greatest key below each given one, or `-missing` if there is none."""
        at, keys = self._to_device(runs, keys)
        positions = self._lower_bound(at, keys) - 1
        mine = self._take(self._keys, positions, positions >= self._starts[at], -self.missing)
        return to_host(self._collective.allreduce(mine, "max"))

    def select(self, runs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted quantiles: the least key with at least `weights[i]` at or below it.

        Each of `weights` must be positive, and no more than its run's total.
        """
        at, wanted = self._to_device(runs, weights)
        if self._collective.size > 1:
            return to_host(self._search_bits(at, wanted))
        if self._running_weights is None:
            positions = self._starts[at] + wanted - 1
        else:
            positions = self._device.search_runs(self._running_weights, self._starts, at, wanted)
        return to_host(self._keys[positions]).astype(np.int64)

    def list_distinct(self, most: int) -> np.ndarray:
        """Each run's distinct keys: int64 [run, most + 1], ascending and padded with `missing`.

        A run with more than `most` has a row without padding, whose keys have no meaning. The keys
        of such a run are not sent if one rank alone has too many.
        """
        mine = self._xp.full((self.n_runs, most + 1), self.missing, np.int64)
        self._device.list_distinct(self._keys, self._starts, mine)
        found = to_host(mine)
        is_full = (found[:, -1] != self.missing).astype(np.int64)
        many = self._collective.allreduce(is_full, "max") > 0
        pooled = np.hstack(self._collective.allgather(found[~many]))
        found[~many], found[many] = distinct_keys(pooled, self.missing)[:, : most + 1], 0
        return found

    def _search_bits(self, at: Array, wanted: Array) -> Array:
        """`select` for several ranks, which finds each key a few bits at a time, from the top.

        The wanted key is the greatest integer that has less than the wanted weight below it. With
        keys of 4 bits (-8 to 7) and 2 bits for each allreduce, the key 3 is found like this:

            found   trials      with too little weight below them
            -8      -4  0  4    -4 and 0, so two steps of 4 are taken
             0       1  2  3    all, so three steps of 1 are taken
        """
        xp, n_bits = self._xp, 8 * self._keys.itemsize
        found = xp.full(len(at), -self.missing - 1, np.int64)
        bits_per_call = (_SEARCHES_PER_CALL // max(len(at), 1)).bit_length()
        bits_per_call = min(max(bits_per_call, 1), _MOST_BITS_PER_CALL)
        while n_bits and len(at):
            taken = min(bits_per_call, n_bits)
            n_bits -= taken
            steps = xp.arange(1, 1 << taken, dtype=np.int64) << n_bits
            trials = (found[:, None] + steps).ravel()
            below = self._weight_below(xp.repeat(at, len(steps)), trials).reshape(len(at), -1)
            found += (below < wanted[:, None]).sum(axis=1) << n_bits
        return found

    def _to_device(self, runs: np.ndarray, numbers: np.ndarray | int) -> tuple[Array, Array]:
        both = (np.array(array, np.int64) for array in np.broadcast_arrays(runs, numbers))
        return self._device.asarray(next(both)), self._device.asarray(next(both))

    def _lower_bound(self, at: Array, keys: Array) -> Array:
        """The position in this rank's keys of the first one in run `at[i]` that is >= `keys[i]`."""
        return self._device.search_runs(self._keys, self._starts, at, keys)

    def _weight_below(self, at: Array, keys: Array) -> Array:
        positions = self._lower_bound(at, keys)
        mine = positions - self._starts[at]
        if self._running_weights is not None:
            mine = self._take(self._running_weights, positions - 1, mine > 0, 0)
        return self._collective.allreduce(mine)

    def _take(self, array: Array, positions: Array, exists: Array, otherwise: int) -> Array:
        """`array[positions]` where `exists` is true, and `otherwise` elsewhere."""
        if not len(array):
            return self._xp.full(len(positions), otherwise, np.int64)
        return self._xp.where(exists, array[positions * exists].astype(np.int64), otherwise)
