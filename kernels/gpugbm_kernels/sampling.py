"""Row and column sampling, by hashing.

There is no random generator, whose state would depend on the order of its calls. Each decision is a
hash of the seed and of what is being decided, so it is the same on any thread, device or rank.
"""

import numpy as np
from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import TreeBuffers

_ODD = 0x2545F4914F6CDD1D
_SALT = 0x1E3779B97F4A7C15
_LOW_HALF = 0xFFFFFFFF
_FEISTEL_ROUNDS = 6


@inlined
def mix(key: int, value: int) -> int:
    """Hash two int64 into one.

    The arithmetic is unsigned, as Numba lets the compiler assume that signed sums never overflow.
    """
    odd = uint64(_ODD)
    state = uint64(key ^ value) * odd + uint64(_SALT)
    state = (state ^ (state >> uint64(32))) * odd + uint64(key)
    state = (state ^ (state >> uint64(29))) * odd
    return int64(state ^ (state >> uint64(32)))


@inlined
def is_row_sampled(seed: int, row_number: int, share: float) -> bool:
    """True with probability `share`."""
    return (mix(seed, row_number) & _LOW_HALF) < share * 2.0**32


@inlined
def _shuffled(key: int, index: int, n: int) -> int:
    """Where a shuffle of `range(n)`, chosen by `key`, puts `index`. It needs no memory.

    A Feistel cipher permutes the integers of `2 * half` bits. It is applied again until the result
    is below `n` (cycle walking), which makes it a permutation of `range(n)`.
    """
    half = 2
    while 1 << 2 * half < n:
        half += 1
    mask = (1 << half) - 1
    while True:
        high, low = index >> half, index & mask
        for round_ in range(_FEISTEL_ROUNDS):
            high, low = low, high ^ (mix(key + round_, low) & mask)
        index = high << half | low
        if index < n:
            return index


@inlined
def _draw_position(seed: int, scope: int, identity: int, position: int, n: int) -> int:
    """Where one draw's shuffle puts a feature. `scope` is 0 for a tree, 1 a level and 2 a node."""
    return _shuffled(mix(seed + scope, identity), position, n)


@inlined
def is_in_tree(n_drawn: int, seed: int, feature: int, n_features: int) -> bool:
    """Whether `colsample_bytree` keeps a feature."""
    return _draw_position(seed, 0, 0, feature, n_features) < n_drawn


@inlined
def is_needed(buffers: TreeBuffers, feature: int) -> bool:
    """Whether the tree reads a feature's histograms: to split on it, or to measure the noise."""
    for i in range(len(buffers.noise_features) if len(buffers.categorical) else 0):
        if buffers.noise_features[i] == feature:
            return True
    n_drawn = buffers.settings[0].features_per_tree
    return is_in_tree(n_drawn, buffers.state[0].seed, feature, len(buffers.features))


@inlined
def is_feature_sampled(
    settings: np.record, seed: int, node: np.record, feature: int, n_features: int
) -> bool:
    """Whether a feature is in the tree's sample, the level's sample of that, and the node's.

    Each draw shuffles the features that the one before it kept, and keeps the first so many.
    """
    if settings.features_per_node == n_features:
        return True
    position, n = feature, n_features
    for scope in range(3):
        if scope == 0:
            identity, n_kept = 0, settings.features_per_tree
        elif scope == 1:
            identity, n_kept = node.depth + 1, settings.features_per_level
        else:
            identity, n_kept = node.path_hash, settings.features_per_node
        if n_kept < n:
            position, n = _draw_position(seed, scope, identity, position, n), n_kept
            if position >= n_kept:
                return False
    return True


@inlined
def mix_words(key: int, words: Array) -> int:
    """Mix each of `words` in turn into the hash `key`."""
    for index in range(len(words)):
        key = mix(key, int64(words[index]))
    return key
