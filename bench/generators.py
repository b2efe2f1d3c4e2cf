"""Rows drawn from a seed. Any range of them can be drawn alone, so a worker can make its own."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Protocol

import joblib
import numpy as np
from scipy import sparse, special

_BLOCK_CELLS = 1 << 20  # Each block of rows has its own seed, and fits a core's cache.
_INFORMATIVE = 24  # columns that the target depends on
_N_CODES = 10, 100, 1000, 3000
_NOISE = 0.5  # the noise's standard deviation; the signal's is about 1


class RowSource(Protocol):
    def rows(self, start: int, stop: int) -> tuple[Any, np.ndarray]:
        """X and y, as float32."""


@dataclass(frozen=True)
class Dense:
    """Of every eight columns, four are normal, two skewed, one has 8 values and one is 90% zero.

    `n_classes` is 0 for regression. The last `n_nearly_zero` columns are 99.9% zero. The
    `categorical` ones, which must be normal, become codes: 10, 100, 1,000 or 3,000 of them in turn.
    """

    n_features: int
    n_classes: int
    seed: int
    n_nearly_zero: int = 0
    categorical: tuple[int, ...] = ()

    def rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        X = np.empty((stop - start, self.n_features), np.float32)
        y = np.empty(stop - start, np.float32)
        size = max(1, _BLOCK_CELLS // self.n_features)

        def fill(block: int) -> None:
            first, last = max(start, block * size), min(stop, (block + 1) * size)
            for whole, part in zip((X, y), self._draw(block, size), strict=True):
                whole[first - start : last - start] = part[first - block * size :][: last - first]

        with ThreadPoolExecutor(joblib.cpu_count()) as pool:
            list(pool.map(fill, range(start // size, -(-stop // size))))
        return X, y

    def _draw(self, block: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, 1, block])
        X = rng.standard_normal((n_rows, self.n_features), np.float32)
        n_usual = self.n_features - self.n_nearly_zero
        informative = np.linspace(0, n_usual - 1, min(n_usual, _INFORMATIVE)).astype(int)
        y = self._target(np.ascontiguousarray(X[:, informative].T), rng)
        usual, rare = X[:, :n_usual], X[:, n_usual:]
        usual[:, 1::8] = np.exp(usual[:, 1::8])
        usual[:, 5::8] = np.exp(2 * usual[:, 5::8])
        usual[:, 3::8] = np.floor(2 * usual[:, 3::8]).clip(-4, 3)
        usual[:, 7::8] = np.maximum(usual[:, 7::8] - 1.28, 0)
        rare[:] = np.maximum(rare - 3.09, 0)
        for column, n_codes in zip(self.categorical, cycle(_N_CODES)):
            ranks = (n_codes * (X[:, column] / 6 + 0.5)).clip(0, n_codes - 1).astype(int)
            X[:, column] = np.random.default_rng([self.seed, 2, column]).permutation(n_codes)[ranks]
        return X, y

    def _target(self, columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        n_outputs = self.n_classes if self.n_classes > 2 else 1
        scores = np.stack([self._signal(columns, output) for output in range(n_outputs)])
        scores += _NOISE * rng.standard_normal(scores.shape, np.float32)
        if self.n_classes > 2:
            return scores.argmax(axis=0)
        return scores[0] > 0 if self.n_classes else scores[0]

    def _signal(self, columns: np.ndarray, output: int) -> np.ndarray:
        """A sum of linear, sine, product and conditional terms, each weaker than the last."""
        rng = np.random.default_rng([self.seed, 0, output])
        signal = np.zeros(columns.shape[1], np.float32)
        for term in range(12):
            a, b = (columns[index] for index in rng.choice(len(columns), 2, replace=False))
            match term % 4:
                case 0:
                    value = a
                case 1:
                    value = np.sin(2 * a + b)
                case 2:
                    value = a * b
                case _:
                    value = a * (b > 0.5)
            signal += 0.55 * 0.9**term * value
        return signal


@dataclass(frozen=True)
class OneHot:
    """Each column of `Dense`, cut at the quantiles of a normal, with a column for each level."""

    dense: Dense
    n_levels: int

    def rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        X, y = self.dense.rows(start, stop)
        levels = (special.ndtr(X) * self.n_levels).clip(max=self.n_levels - 1).astype(np.int8)
        is_set = levels[:, :, None] == np.arange(self.n_levels)
        return is_set.reshape(len(X), -1).astype(np.float32), y


@dataclass(frozen=True)
class Sparse:
    """A CSR matrix with two classes. A few columns are common and most are rare, as words are."""

    n_features: int
    row_entries: int
    seed: int

    def rows(self, start: int, stop: int) -> tuple[Any, np.ndarray]:
        size = _BLOCK_CELLS // self.row_entries
        blocks = [self._draw(block, size) for block in range(start // size, -(-stop // size))]
        wanted = slice(start % size, start % size + stop - start)
        matrices, targets = zip(*blocks, strict=True)
        return sparse.vstack(matrices, "csr")[wanted], np.concatenate(targets)[wanted]

    def _draw(self, block: int, n_rows: int) -> tuple[Any, np.ndarray]:
        rng = np.random.default_rng([self.seed, 1, block])
        shape = n_rows, self.row_entries
        # One entry from each stripe of columns keeps a row sorted and free of duplicates.
        stripe = self.n_features // self.row_entries
        ranks = (stripe * rng.random(shape) ** 3).astype(np.int32)
        indices = ranks + stripe * np.arange(self.row_entries, dtype=np.int32)
        values = np.exp(rng.standard_normal(shape, np.float32) / 2)
        starts = np.arange(0, values.size + 1, self.row_entries)
        X = sparse.csr_matrix((values.ravel(), indices.ravel(), starts), (n_rows, self.n_features))
        effects = np.random.default_rng([self.seed, 0]).standard_normal(self.n_features)
        signal = (effects[indices] * values / (1 + ranks)).sum(axis=1) / 2
        return X, (signal + _NOISE * rng.standard_normal(n_rows) > 0).astype(np.float32)
