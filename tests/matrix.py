"""The rows of the fingerprint matrix. A new feature adds one; the tests try it on every layout."""

from dataclasses import dataclass, field

import numpy as np

from gpugbm import AFT, Huber, Metric, Quantile, Tweedie
from tests.training import awkward_columns, few_valued_columns, signal_of

N_ROWS = 2400


def censored(time):
    """In turn: exact, censored on the right, censored on the left, and within an interval."""
    factors = np.resize([[1, 1], [0.7, np.inf], [0, 1.5], [0.5, 2]], (len(time), 2))
    return time[:, None] * factors


TARGETS = {
    "number": lambda signal: signal,
    "two numbers": lambda signal: np.column_stack([signal, np.abs(signal)]),
    "amount": lambda signal: np.rint(np.exp(signal / 4)),
    "positive": lambda signal: np.exp(signal / 4),
    "share": lambda signal: np.clip(signal / 8 + 0.3, 0, 1),
    "bounds": lambda signal: censored(0.1 + np.square(signal.clip(-4) + 4)),
    "labels": lambda signal: np.column_stack([signal > 1, signal > 3, abs(signal) < 1]),
    "binary": lambda signal: signal > 1,
    "classes": lambda signal: np.digitize(signal, [0, 3]),
    "relevance": lambda signal: np.digitize(signal, [0, 2, 4]),
}
TASKS = dict.fromkeys(["binary", "classes", "labels"], "classification") | {"relevance": "ranking"}
OBJECTIVES = {"regression": "squared_error", "classification": "log_loss", "ranking": "ndcg"}


def lopsided(y, raw):
    weight = 1.0 + 3.0 * (raw < y)
    return weight * (raw - y), weight


def mean_and_spread(y, raw):
    gradient = raw.copy()
    gradient[:, 0] -= y
    gradient[:, 1] -= abs(raw[:, 0] - y)
    return gradient, 0 * raw + 1


mean_and_spread.gpugbm_base_score = [0.5, 2.0]


def error_of_mean(y, predicted, sample_weight=None):
    return np.average(abs(predicted[:, 0] - y), weights=sample_weight)


def adjacent_pairs(y, raw, qid):
    """Squared error in the difference between each row and the next of its query."""
    excess = (raw[1:] - raw[:-1] - (y[1:] - y[:-1])) * (qid[1:] == qid[:-1])
    gradient = 0 * raw
    gradient[1:] += excess
    gradient[:-1] -= excess
    return gradient, 0 * raw + 2


@dataclass
class Feature:
    target: str = "number"
    params: dict = field(default_factory=dict)
    weights: bool = True
    counts: str | None = None  # "of targets" or "of means": the table is grouped
    margin: bool = False
    more_columns: str | None = None

    @property
    def task(self):
        return TASKS.get(self.target, "regression")

    @property
    def depends_on_row_order(self):
        return self.task == "ranking" or bool({"subsample", "validation_fraction"} & {*self.params})

    def all_params(self):
        return {
            "n_estimators": 3,
            "max_depth": 4,
            "objective": OBJECTIVES[self.task],
            **self.params,
        }

    def data(self):
        """The arguments of `fit`."""
        rng = np.random.default_rng(0)
        if self.counts:
            return self.grouped_data(rng)
        X = awkward_columns(rng, N_ROWS)
        signal = signal_of(X, rng)
        if self.more_columns == "categories":
            codes = rng.integers(0, 400, N_ROWS)
            X, signal = (
                np.column_stack([X, np.where(codes, codes, np.nan)]),
                signal + 3 * (codes % 2),
            )
        if self.more_columns == "rare":
            rare = rng.normal(size=(N_ROWS, 40)) * (rng.random((N_ROWS, 40)) < 0.02)
            X, signal = np.column_stack([X, rare]), signal + 20 * rare[:, :4].sum(axis=1)
        if self.more_columns == "few values":
            few = few_valued_columns(rng, N_ROWS, 20)
            X, signal = (
                np.column_stack([X, few]),
                signal + 3 * np.nan_to_num(few[:, :4]).sum(axis=1),
            )
        data = {"X": X.astype(np.float32), "y": TARGETS[self.target](signal)}
        if self.weights:
            data["sample_weight"] = rng.lognormal(size=N_ROWS) * (rng.random(N_ROWS) > 0.05)
        if self.margin:
            data["base_margin"] = rng.normal(size=N_ROWS) / 3
        if self.task == "ranking":
            data["qid"] = np.arange(N_ROWS) // 37
        return data

    def grouped_data(self, rng):
        """Clicks on 40 adverts, with counts as weights: for each outcome, or behind each rate."""
        row = np.arange(N_ROWS)
        advert, hour, clicked = row // 60, row // 2 % 30, row % 2
        rate = 0.4 + np.sin(advert) / 4 + hour / 300
        shown = np.ceil(rng.lognormal(4, 1.5, N_ROWS // 2)).astype(int).repeat(2) + 2
        clicks = 1 + rng.binomial(shown - 2, rate)
        X = np.column_stack([advert, hour]).astype(np.float32)
        if self.counts == "of means":
            return {"X": X, "y": clicks / shown, "sample_weight": shown}
        return {"X": X, "y": clicked, "sample_weight": np.where(clicked, clicks, shown - clicks)}


FEATURES = {
    "regression": Feature(),
    "unweighted": Feature(weights=False),
    "binary": Feature("binary"),
    "binary with margin": Feature("binary", margin=True),
    "multiclass": Feature("classes"),
    "class weights": Feature("classes", {"class_weight": "balanced"}),
    "regularised": Feature(params={"reg_alpha": 3, "min_split_loss": 2, "max_delta_step": 1.5}),
    "custom objective": Feature(params={"objective": lopsided}),
    "custom outputs": Feature(
        params={"objective": mean_and_spread, "eval_metric": Metric(error_of_mean)}
    ),
    "custom ranking": Feature("relevance", {"objective": adjacent_pairs}),
    "two targets": Feature("two numbers"),
    "absolute error": Feature(params={"objective": "absolute_error"}, weights=False),
    "quantile": Feature(params={"objective": Quantile(0.9), "monotone_constraints": {1: 1}}),
    "several quantiles": Feature(params={"objective": Quantile([0.3, 0.4, 0.9])}),
    "cross entropy": Feature("share", {"objective": "cross_entropy"}, margin=True),
    "censored times": Feature("bounds", {"objective": AFT(scale=0.8)}, margin=True),
    "multilabel": Feature("labels"),
    "huber": Feature(params={"objective": Huber(0.7)}),
    "poisson with exposure": Feature("amount", {"objective": "poisson"}, margin=True),
    "gamma": Feature("positive", {"objective": "gamma"}),
    "tweedie": Feature("amount", {"objective": Tweedie(1.3)}),
    "ranking": Feature("relevance", weights=False),
    "row sampling": Feature("binary", {"subsample": 0.8, "random_state": 5}),
    "held-out rows": Feature(
        "classes",
        {"validation_fraction": 0.2, "early_stopping_rounds": 2, "class_weight": "balanced"},
    ),
    "held-out queries": Feature(
        "relevance",
        {"validation_fraction": 0.3, "early_stopping_rounds": 5, "early_stopping_min_delta": 0.001},
    ),
    "column sampling": Feature(
        params={"colsample_bytree": 0.9, "colsample_bylevel": 0.9, "colsample_bynode": 0.6}
    ),
    "best first": Feature(params={"grow_policy": "lossguide", "max_leaves": 40, "max_depth": None}),
    "any depth": Feature(params={"max_depth": None, "min_child_weight": 60}),
    "leaf size": Feature(
        "binary",
        {"min_samples_leaf": 150, "categorical_features": [2, 7]},
        more_columns="categories",
    ),
    "fine bins": Feature(params={"max_bin": 1000}),
    "monotone": Feature(params={"monotone_constraints": {0: 1, 1: 1, 4: -1}}),
    "interactions": Feature(params={"interaction_constraints": [[0, 2], [1, 3, 4]]}),
    "categories": Feature(params={"categorical_features": [2, 7]}, more_columns="categories"),
    "counts of targets": Feature(
        "binary", {"categorical_features": [0], "class_weight": "balanced"}, counts="of targets"
    ),
    "counts of means": Feature(params={"categorical_features": [0]}, counts="of means"),
    "rare values": Feature(more_columns="rare"),
    "few of many columns": Feature(
        params={"colsample_bytree": 0.3, "categorical_features": [2, 9]}, more_columns="few values"
    ),
    "few values": Feature(params={"categorical_features": [9]}, more_columns="few values"),
}
