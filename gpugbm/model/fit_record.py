"""What a model remembers of the fit that made it. It serves to train on, and not to predict."""

from dataclasses import dataclass, field
from typing import Any

# Each metric's value in every round so far, keyed by the eval set's name and then by the metric's.
History = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class FitRecord:
    task: str
    params: dict[str, Any]  # as plain JSON; see `estimators/plain_params.py`
    digest: str | None = None  # of the data, if the fit had early stopping
    # The models of a fit's successive rounds share one history, which grows. So it may have more
    # rounds than the model: read it through `first_values`.
    history: History = field(default_factory=dict)
    last_rate: float | None = None  # the learning rate when it ended, which a callback may have set


def has_rounds(history: History, n_rounds: int) -> bool:
    """If not, it cannot be the history of a model that long, such as one that a user assigned."""
    return all(len(values) == n_rounds for of_set in history.values() for values in of_set.values())


def first_values(history: History, n_rounds: int) -> History:
    """A copy of the history of the first rounds."""
    return {
        name: {metric: values[:n_rounds] for metric, values in metrics.items()}
        for name, metrics in history.items()
    }
