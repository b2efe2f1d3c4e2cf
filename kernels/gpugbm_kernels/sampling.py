"""Randomness as a hash of what is being decided, so that it is the same wherever that happens."""

import numpy as np
from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64

_ODD = 0x2545F4914F6CDD1D
_SALT = 0x1E3779B97F4A7C15
_LOW_HALF = 0xFFFFFFFF
_FEISTEL_ROUNDS = 6


@inlined
def mix(key: int, value: int) -> int:
    """A well-stirred int64 from two.

    The arithmetic is unsigned, as Numba lets the compiler assume that a signed one never overflows.
    """
    odd = uint64(_ODD)
    state = uint64(key ^ value) * odd + uint64(_SALT)
    state = (state ^ (state >> uint64(32))) * odd + uint64(key)
    state = (state ^ (state >> uint64(29))) * odd
    return int64(state ^ (state >> uint64(32)))


@inlined
def is_row_sampled(seed: int, row_number: int, share: float) -> bool:
    return (mix(seed, row_number) & _LOW_HALF) < share * 2.0**32


@inlined
def _shuffled(key: int, index: int, n: int) -> int:
    """Where a shuffle of `range(n)` puts `index`: a Feistel cipher, run until it lands inside."""
    half = 2
    while 1 << 2 * half < n:
        half += 1
    mask = (1 << half) - 1
    while True:
        high, low = index >> half, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            high, low = low, high ^ (mix(key + turn, low) & mask)
        index = high << half | low
        if index < n:
            return index


@inlined
def _place_in_draw(seed: int, stage: int, name: int, place: int, n: int) -> int:
    return _shuffled(mix(seed + stage, name), place, n)


@inlined
def is_in_tree(settings: np.record, seed: int, feature: int, n_features: int) -> bool:
    return _place_in_draw(seed, 0, 0, feature, n_features) < settings.features_per_tree


@inlined
def is_feature_sampled(
    settings: np.record, seed: int, node: np.record, feature: int, n_features: int
) -> bool:
    """Whether a feature is in the tree's sample, the level's part of that, and the node's."""
    if settings.features_per_node == n_features:
        return True
    place, n = feature, n_features
    for stage in range(3):
        if stage == 0:
            name, n_kept = 0, settings.features_per_tree
        elif stage == 1:
            name, n_kept = node.depth + 1, settings.features_per_level
        else:
            name, n_kept = node.path_hash, settings.features_per_node
        if n_kept < n:
            place, n = _place_in_draw(seed, stage, name, place, n), n_kept
            if place >= n_kept:
                return False
    return True


@inlined
def mix_words(key: int, words: Array) -> int:
    """A hash that has taken in some more words."""
    for index in range(len(words)):
        key = mix(key, int64(words[index]))
    return key
