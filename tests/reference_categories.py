"""A slow, obvious twin of the categorical search. It shares no code with the product.

It works on the rows themselves, in floats, where the kernels work on integer histograms.
"""

from dataclasses import dataclass

import numpy as np

from tests.reference import reference_cuts

MISSING = -1  # as a category


def rounded_up(values):
    """Each size, at the top of its binade."""
    return np.ldexp(np.sign(abs(values)), np.frexp(values)[1])


@dataclass
class ReferenceSearch:
    """One tree's search. A categorical column of `X` holds codes from 0 up, or NaN."""

    X: np.ndarray
    categorical: list
    gradient: np.ndarray
    hessian: np.ndarray
    min_child_weight: float = 1
    reg_lambda: float = 1
    min_samples_leaf: int | None = None
    max_bin: int = 256

    def sums(self, rows, labels):
        """The labels that these rows have, and the gradient and hessian of each."""
        found, inverse = np.unique(labels[rows], return_inverse=True)
        return found, *(np.bincount(inverse, each[rows]) for each in (self.gradient, self.hessian))

    def finest_numbers(self):
        """The bins of up to four numeric columns, of 24 bins or more."""
        numbers = [column for at, column in enumerate(self.X.T) if at not in self.categorical]
        with_cuts = [(column, reference_cuts(column, self.max_bin)) for column in numbers]
        return [
            np.where(np.isnan(column), MISSING, np.searchsorted(cuts, column, "right"))
            for column, cuts in sorted(with_cuts, key=lambda pair: -len(pair[1]))[:4]
            if len(cuts) >= 23
        ]

    def noise(self, rows):
        """The variance of these rows' gradients, for each unit of hessian."""
        gradients, hessians = rounded_up(self.gradient), rounded_up(self.hessian)
        overall = (gradients**2).sum() / hessians.sum()
        typical_hessian = 0.6 * (hessians**2).sum() / hessians.sum()
        total = self.hessian[rows].sum()
        mean = self.gradient[rows].sum() / total

        steps, between, numbers = [], 0, self.finest_numbers()
        for bins in numbers:
            found, gradient, hessian = self.sums(rows, bins)
            kept = (found != MISSING) & (hessian > 0)
            means, hessian = gradient[kept] / hessian[kept], hessian[kept]
            between += (hessian * (means - mean) ** 2).sum()
            steps += list(np.diff(means) ** 2 / (1 / hessian[1:] + 1 / hessian[:-1]))
        within = (8 * overall + sum(steps)) / (8 + len(steps))
        trend = max(0, between - sum(steps)) / max(1, len(numbers)) * typical_hessian / total
        return 1.3 * (within + trend)

    def prior(self, gradient, hessian, noise):
        """The hessian that shrinks these categories, or None if they may not be split."""
        mean, present = gradient.sum() / hessian.sum(), hessian > 0
        terms = (gradient - mean * hessian)[present] ** 2 / hessian[present]
        spread, n = terms.sum(), len(terms)
        if spread <= 0.7 * noise * max(0, n - 16):
            return None
        n_free = max(0, n - 8)
        error = min(np.sqrt((terms**2).sum()), 3 * noise * np.sqrt(2 * n_free))
        excess = max(spread - noise * n_free - 2 * error, spread * 8 / n)
        return noise * n_free / excess * hessian.sum() / n

    def thresholds(self, effects, hessian, counts):
        """64 even steps over the effects, or over a step that leaves too little beside it."""
        low, high = min(0, effects.min()), max(0, effects.max())
        for _ in range(4):
            edges = np.linspace(low, high, 65)
            buckets = np.searchsorted(edges[1:-1], effects, "right")
            crowded = [at for at in range(64) if self.is_crowded(buckets, at, hessian, counts)]
            if not crowded:
                break
            low, high = edges[crowded[0] : crowded[0] + 2]
        return edges[1:-1]

    def is_crowded(self, buckets, at, hessian, counts):
        sides, beside = (buckets < at, buckets > at), buckets != at
        if any(self.is_enough(one, hessian, counts) or hessian[one].sum() < 0 for one in sides):
            return False
        has_most_rows = self.min_samples_leaf and counts[beside].sum() < counts.sum() // 64
        is_needed = self.is_enough(buckets <= at, hessian, counts)
        return is_needed and (has_most_rows or hessian[beside].sum() < hessian.sum() / 64)

    def is_enough(self, side, hessian, counts):
        has_rows = counts[side].sum() >= (self.min_samples_leaf or 0)
        return has_rows and hessian[side].sum() >= self.min_child_weight

    def score(self, gradient, hessian):
        return gradient**2 / (hessian + self.reg_lambda)

    def splits(self, rows, feature):
        """Each allowed split's gain, and the categories that it sends left."""
        codes = np.nan_to_num(self.X[:, feature], nan=MISSING).astype(int)
        found, gradient, hessian = self.sums(rows, codes)
        prior, present = self.prior(gradient, hessian, self.noise(rows)), hessian > 0
        if prior is None:
            return
        total, cover = gradient.sum(), hessian.sum()
        sizes = np.where(present, hessian + prior, np.inf)
        centre = (gradient / sizes).sum() / (hessian / sizes).sum() if prior else total / cover
        effects = (gradient - centre * hessian) / sizes
        shrunk = np.where(present, (centre + effects) * hessian, gradient)
        absent = {*codes, MISSING} - {*found}
        counts = np.unique(codes[rows], return_counts=True)[1]
        for threshold in self.thresholds(effects, hessian, counts):
            is_left = effects < threshold
            left = shrunk[is_left].sum(), hessian[is_left].sum()
            right = total - left[0], cover - left[1]
            if all(self.is_enough(side, hessian, counts) for side in (is_left, ~is_left)):
                gain = self.score(*left) + self.score(*right) - self.score(total, cover)
                yield gain, {*found[is_left], *(absent if threshold > 0 else ())}

    def best(self, rows):
        """The gain, the feature and the left categories of the best split; no gain if none."""
        best = 0, None, None
        for feature in self.categorical:
            for gain, left in self.splits(rows, feature):
                if gain > best[0]:
                    best = gain, feature, left
        return best
