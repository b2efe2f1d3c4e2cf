"""Computes the metrics of eval sets and held-out rows round by round, and finds the best round."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TypeVar

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.fold_plan import HELD_OUT_NAME, fold_name
from gpugbm.job import History, Job, MetricValues, Progress
from gpugbm.metrics import EvalData, deciding_metric, resolve_metrics
from gpugbm.metrics.auc import OneClassError
from gpugbm.metrics.means import Mean
from gpugbm.model.model import Model
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm.training.dataset import BinnedDataset, EvalDataset
from gpugbm.training.eval_scores import EvalScores
from gpugbm.training.recording import RankRecorder, wait_for_device
from gpugbm_kernels.device import Array, Device

Value = TypeVar("Value")


class Evaluation:
    """Keeps the raw scores of this rank's eval rows, which start as `scores_of` gives them.

    Held-out rows get theirs along with the training rows, in `scores`, which is float64
    [fold * output, row]. All ranks must use their evaluations alike.
    """

    def __init__(
        self,
        job: Job,
        objective: Objective,
        dataset: BinnedDataset,
        eval_datasets: Sequence[EvalDataset],
        scores_of: Callable[[EvalDataset], Array],
        scores: Array,
        device: Device,
        collective: Collective,
    ) -> None:
        self._link, self._device, self._collective = objective.link, device, collective
        self.eval_scores = [EvalScores(one, scores_of(one), device) for one in eval_datasets]
        self._scores, self._n_outputs = scores, dataset.info.n_outputs
        self._recorder = RankRecorder(device.make_recorder(), collective)
        self._predicted: dict[str, Array] = {}  # by name, for the metrics that are no `Mean`
        infos: dict[str, MetaInfo] = {one.name: one.info for one in eval_datasets}
        self._held_out: dict[str, Array] = {}  # each fold's rows, by its name
        for fold, held_out in enumerate(dataset.folds.held_out if dataset.folds else ()):
            name = fold_name(fold) if job.is_cross_validation else HELD_OUT_NAME
            self._held_out[name], infos[name] = held_out
        self._wants_mean = job.is_cross_validation
        self._specs = resolve_metrics(job.params, objective)
        self._evaluators = {}  # by eval set or fold, then by metric
        for name, info in infos.items():
            data, specs = EvalData(name, info, device, collective), self._specs.items()
            try:
                self._evaluators[name] = {metric: one.make_evaluator(data) for metric, one in specs}
            except OneClassError:
                if name not in self._held_out:
                    raise
                raise ValueError(
                    f"The held-out rows {name!r} have one class only, but AUC and average "
                    "precision need two. A class is too rare: use fewer folds, or log_loss."
                ) from None
        every = (one for of_set in self._evaluators.values() for one in of_set.values())
        self._means = [one for one in every if isinstance(one, Mean)]

    def close(self) -> None:
        self._recorder.close()

    def queue_metrics(self) -> None:
        """Queue all the work on the current raw scores that needs no wait for the device."""
        self._recorder.replay(self._queue_all)
        for mean in self._means:
            mean.fetch()

    def read_metrics(self) -> MetricValues:
        """Each metric over all ranks' rows, once the device has done what was queued.

        The means are ready by then. The others, which sort or call the user, are computed here.
        """
        values = {
            name: {
                metric: one.read() if isinstance(one, Mean) else one(self._predicted[name])
                for metric, one in evaluators.items()
            }
            for name, evaluators in self._evaluators.items()
        }
        if self._wants_mean:
            values[HELD_OUT_NAME] = {
                metric: _mean([values[name][metric] for name in self._held_out])
                for metric in self._specs
            }
        return values

    def add_trees(self, trees: Sequence[Tree]) -> MetricValues:
        """Add whole rounds that were grown earlier to the eval sets, and compute the metrics."""
        for one in self.eval_scores:
            one.dataset.add_scores(trees, one.scores, self._device)
        self.queue_metrics()
        wait_for_device(self._device, self._collective)
        return self.read_metrics()

    def _queue_all(self) -> None:
        self._predicted.clear()
        for one in self.eval_scores:
            self._queue(one.dataset.name, one.scores)
        width = self._n_outputs
        for fold, (name, rows) in enumerate(self._held_out.items()):
            self._queue(name, self._scores[fold * width :][:width].take(rows, axis=1))

    def _queue(self, name: str, scores: Array) -> None:
        predicted = self._link.inverse(scores, self._device)
        for evaluator in self._evaluators[name].values():
            if isinstance(evaluator, Mean):
                evaluator.queue(predicted)
            else:
                self._predicted[name] = predicted


def _mean(values: list[float]) -> float:
    """Added from left to right, since the built-in `sum` rounds differently from Python 3.12 on."""
    return reduce(operator.add, values) / len(values)


class EarlyStopping:
    """Follows the last metric on the last eval set, or on the held-out rows if there are any.

    A round becomes the best if it beats the best so far by more than `early_stopping_min_delta`.
    A cross-validation has a best round even if it is never to stop early.
    """

    def __init__(self, job: Job, objective: Objective) -> None:
        self._is_on = job.params.early_stopping_rounds is not None or job.is_cross_validation
        self._min_delta = job.params.early_stopping_min_delta
        self._metric, spec = deciding_metric(job.params, objective)
        self._sign = spec.sign

    def best_round(self, history: History) -> int | None:
        """None without early stopping, or while the metric has no value but NaN."""
        values, best = self._followed(history) if history else [], None
        for index, value in enumerate(values):
            if self._beats(value, None if best is None else values[best]):
                best = index
        return best

    def best_with(self, metrics: MetricValues, progress: Progress) -> int | None:
        """The best round once the next one has these values. This takes constant time."""
        best = progress.model.best_iteration
        so_far = None if best is None else self._followed(progress.history)[best]
        return progress.model.n_rounds if self._beats(self._followed(metrics), so_far) else best

    def _beats(self, value: float, best: float | None) -> bool:
        if not self._is_on or math.isnan(value):
            return False
        return best is None or self._sign * value > self._sign * best + self._min_delta

    def _followed(self, by_set: Mapping[str, Mapping[str, Value]]) -> Value:
        return [*by_set.values()][-1][self._metric]


def is_out_of_patience(model: Model, params: Params) -> bool:
    """Whether `early_stopping_rounds` have passed since the best round."""
    best, patience = model.best_iteration, params.early_stopping_rounds
    return patience is not None and best is not None and model.n_rounds - 1 - best >= patience
